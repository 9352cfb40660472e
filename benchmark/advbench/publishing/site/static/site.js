// Sorting, filtering and copying. The pages are complete without them.
"use strict";

function sortBy(heading) {
  const table = heading.closest("table");
  const flipped = { ascending: "descending", descending: "ascending" };
  const order = flipped[heading.getAttribute("aria-sort")] ?? heading.dataset.first;
  const sign = order === "ascending" ? 1 : -1;
  const alphabet = new Intl.Collator(undefined, { numeric: true });
  const keyed = [...table.tBodies[0].rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: "value" in cell.dataset ? parseFloat(cell.dataset.value) : cell.querySelector("a").textContent };
  });
  // Empty cells go last in either direction, and equal ones keep the order of their ranks.
  keyed.sort(
    (a, b) =>
      Number.isNaN(a.key) - Number.isNaN(b.key) ||
      sign * (typeof a.key === "string" ? alphabet.compare(a.key, b.key) : a.key - b.key) ||
      a.row.dataset.entry - b.row.dataset.entry,
  );
  table.tBodies[0].append(...keyed.map(({ row }) => row));
  table.querySelector("[aria-sort]").removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
}

function filter(form) {
  const { words, network, flag } = Object.fromEntries(new FormData(form));
  const wanted = words.toLowerCase().split(/\s+/);
  const matches = (row) =>
    wanted.every((word) => row.querySelector(".name").textContent.toLowerCase().includes(word)) &&
    (!network || row.dataset.network === network) &&
    (!flag || row.dataset.flags.split(" ").includes(flag.trim()));
  for (const section of document.querySelectorAll(".ranking")) {
    const rows = [...section.querySelectorAll("tbody tr")];
    const shown = new Set(rows.filter(matches).map((row) => row.dataset.entry));
    for (const each of section.querySelectorAll("[data-entry]")) {
      each.classList.toggle("filtered", !shown.has(each.dataset.entry));
    }
    const all = `${rows.length} ${rows.length === 1 ? "row" : "rows"}`;
    section.querySelector(".count").textContent = shown.size < rows.length ? `${shown.size} of ${all}` : all;
    section.querySelector(".nothing").hidden = shown.size > 0;
  }
}

for (const heading of document.querySelectorAll("th[data-first]")) {
  heading.addEventListener("click", () => sortBy(heading));
}

for (const form of document.querySelectorAll(".filters")) {
  form.hidden = false;
  form.addEventListener("input", () => filter(form));
  form.addEventListener("submit", (event) => event.preventDefault());
  // Going back restores what was typed, without an input event.
  addEventListener("pageshow", () => filter(form));
}

for (const block of navigator.clipboard ? document.querySelectorAll(".command") : []) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: "Copy" });
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(block.querySelector("code").textContent);
    button.textContent = "Copied";
  });
  block.append(button);
}
