// Sorts and filters the function table, zooms the flame graph, and opens a function's code.
"use strict";

const table = /** @type {HTMLTableElement} */ (document.getElementById("functions"));
const filter = /** @type {HTMLInputElement} */ (document.getElementById("filter"));
const headers = Array.from(table.querySelectorAll("th"));
const rows = Array.from(table.tBodies[0].rows);
const flames = Array.from(/** @type {NodeListOf<HTMLElement>} */ (document.querySelectorAll("#flame button")));

/** @param {HTMLTableCellElement} header */
function sortBy(header) {
  const isNumber = header.classList.contains("number");
  const before = header.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : isNumber;
  headers.forEach((other) => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const keyed = rows.map((row) => ({ row, text: row.cells[header.cellIndex].textContent || "" }));
  keyed.sort((a, b) => {
    // A count that was not recorded is neither large nor small: it always comes last.
    if (isNumber && (a.text === "?" || b.text === "?")) return Number(a.text === "?") - Number(b.text === "?");
    const order = isNumber ? parseFloat(a.text) - parseFloat(b.text) : a.text.localeCompare(b.text);
    return descending ? -order : order;
  });
  table.tBodies[0].replaceChildren(...keyed.map(({ row }) => row));
}

/** @param {HTMLElement} chosen */
function zoomTo(chosen) {
  const scale = 100 / Number(chosen.dataset.width);
  for (const frame of flames) {
    const start = (Number(frame.dataset.left) - Number(chosen.dataset.left)) * scale;
    const left = Math.max(start, 0);
    const right = Math.min(start + Number(frame.dataset.width) * scale, 100);
    frame.hidden = right - left < 1e-6;
    frame.style.left = `${left}%`;
    frame.style.width = `${right - left}%`;
  }
}

headers.forEach((header) => header.addEventListener("click", () => sortBy(header)));
flames.forEach((frame) => frame.addEventListener("click", () => zoomTo(frame)));
filter.addEventListener("input", () => {
  const wanted = filter.value.toLowerCase();
  for (const row of rows) row.hidden = !(row.cells[0].textContent || "").toLowerCase().includes(wanted);
});
for (const link of Array.from(table.querySelectorAll("a"))) {
  const listing = /** @type {HTMLDetailsElement} */ (document.querySelector(link.hash));
  link.addEventListener("click", () => listing.setAttribute("open", ""));
}
