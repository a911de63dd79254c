"use strict";
const body = document.querySelector("#trials tbody");
const headings = [...document.querySelectorAll("#trials th")];
const filter = document.querySelector("#trials input");
const count = document.getElementById("count");
const more = document.getElementById("more");
const ranked = [...body.rows];
let sorted = ranked;
let limit = Number(count.dataset.rows);

// Only the rows on show are in the document, which keeps a table of thousands quick.
function show() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = sorted.filter((row) => words.every((word) => row.textContent.toLowerCase().includes(word)));
  const shown = found.slice(0, limit);
  const rows = document.createDocumentFragment();
  for (const row of shown) {
    row.hidden = false;
    rows.append(row);
  }
  body.replaceChildren(rows);
  count.textContent = `${shown.length} of ${found.length} shown`;
  more.hidden = shown.length === found.length;
}

// A loss of inf or nan is the largest. An empty cell is null, and goes last in either direction.
function keyOf(cell, isText) {
  const text = cell.dataset.value ?? cell.textContent;
  if (isText || text === "") return text || null;
  const number = parseFloat(text);
  return Number.isNaN(number) ? Infinity : number;
}

function sortBy(heading) {
  const reversed = { ascending: "descending", descending: "ascending" }[heading.getAttribute("aria-sort")];
  const direction = reversed ?? heading.dataset.first ?? "ascending";
  const sign = direction === "ascending" ? 1 : -1;
  headings.forEach((each) => each.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", direction);
  sorted = ranked
    .map((row) => [keyOf(row.cells[heading.cellIndex], "text" in heading.dataset), row])
    .sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : sign * ((a > b) - (a < b))))
    .map(([, row]) => row);
  show();
}

headings.forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
filter.addEventListener("input", show);
more.addEventListener("click", () => {
  limit *= 4;
  show();
});
filter.hidden = false;
show();
