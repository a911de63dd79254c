"use strict";
const body = document.querySelector("#trials tbody");
const headings = [...document.querySelectorAll("#trials th")];
const filter = document.querySelector("#trials input");
const count = document.getElementById("count");
const more = document.getElementById("more");
const changes = JSON.parse(document.getElementById("changes").textContent);
const ranked = [...body.rows];
let sorted = ranked;
let limit = Number(count.dataset.rows);

// A row spells out its first few changes. Its button has the rest, as places in `changes`.
function restOf(row) {
  return row.querySelector("button")?.dataset.rest.split(" ") ?? [];
}

function matcher(word) {
  const named = changes.map((change) => change.toLowerCase().includes(word));
  const isNamed = named.includes(true);
  return (row) =>
    [...row.cells].some((cell) => cell.textContent.toLowerCase().includes(word)) ||
    (isNamed && restOf(row).some((place) => named[place]));
}

function spellOut(button) {
  const codes = restOf(button.closest("tr")).map((place) =>
    Object.assign(document.createElement("code"), { textContent: changes[place] }),
  );
  button.replaceWith(...codes.flatMap((code) => [code, " "]));
}

// Only the rows on show are in the document, which keeps a table of thousands quick.
function show() {
  const matchers = filter.value.toLowerCase().split(/\s+/).filter(Boolean).map(matcher);
  const found = sorted.filter((row) => matchers.every((matches) => matches(row)));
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
  const number = parseFloat(text.replace("~", ""));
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
body.addEventListener("click", ({ target }) => target.matches("button") && spellOut(target));
filter.addEventListener("input", show);
more.addEventListener("click", () => {
  limit *= 4;
  show();
});
filter.hidden = false;
show();
