"""The built-in plugins. They load through entry points, and import only the public API of advbench."""
