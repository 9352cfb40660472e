// Sorting, filtering and copying. The pages are complete without them.
"use strict";

function sortBy(heading, order) {
  const table = heading.closest("table");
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
  const sections = [...document.querySelectorAll(".ranking")];
  for (const section of sections) {
    const rows = [...section.querySelectorAll("tbody tr")];
    const shown = new Set(rows.filter(matches).map((row) => row.dataset.entry));
    for (const each of section.querySelectorAll("[data-entry]")) {
      each.classList.toggle("filtered", !shown.has(each.dataset.entry));
    }
    const all = `${rows.length} ${rows.length === 1 ? "row" : "rows"}`;
    section.querySelector(".count").textContent = shown.size < rows.length ? `${shown.size} of ${all}` : all;
    const names = rows.filter(matches).map((row) => row.querySelector(".name a").textContent);
    for (const each of section.querySelectorAll("[data-name]")) {
      each.classList.toggle("filtered", !names.includes(each.dataset.name));
    }
    section.classList.toggle("few", shown.size < Math.min(rows.length, 5));
    section.hidden = shown.size === 0;
  }
  document.querySelector(".nothing").hidden = sections.some((section) => !section.hidden);
}

// Each table's order is kept in the history, so that Back returns to it.
const headings = [...document.querySelectorAll("th[data-first]")];
headings.forEach((heading, place) => {
  if (history.state?.[place]) sortBy(heading, history.state[place]);
  heading.addEventListener("click", () => {
    const flipped = { ascending: "descending", descending: "ascending" };
    sortBy(heading, flipped[heading.getAttribute("aria-sort")] ?? heading.dataset.first);
    history.replaceState(headings.map((each) => each.getAttribute("aria-sort")), "");
  });
});

// A sticky heading sticks to the box that scrolls sideways, and not to the page.
addEventListener("scroll", () => {
  for (const table of document.querySelectorAll(".board")) {
    const { top, height } = table.getBoundingClientRect();
    const down = Math.max(0, Math.min(-top, height - 2 * table.tHead.offsetHeight));
    for (const cell of table.tHead.rows[0].cells) cell.style.transform = `translateY(${down}px)`;
  }
});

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
