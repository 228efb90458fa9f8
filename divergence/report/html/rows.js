// Filters the table of layers, and brings into view whatever a link points at.
// The filter lives in the history entry, so Back and Reload restore the controls and the rows together.
const fields = [...document.querySelectorAll("#controls :is(input, select)")];

function filterRows(values) {
  if (!fields.length) return;
  fields.forEach((field, n) => field.value === values[n] || (field.value = values[n]));
  history.replaceState(values, "");
  const words = values[0].toLowerCase().split(/\s+/);
  const rows = [...byId("rows").tBodies[0].rows];
  for (const row of rows) {
    const [, layer, type, pass, status] = [...row.cells].map((cell) => cell.textContent.toLowerCase());
    row.hidden = !(
      words.every((word) => layer.includes(word) || type.includes(word)) &&
      ["", pass].includes(values[1]) &&
      ["", status].includes(values[2])
    );
  }
  byId("tally").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
}

function reveal(target) {
  if (!target?.matches("tr, details")) return;
  if (target.hidden) filterRows(["", "", ""]);
  target.closest("details")?.setAttribute("open", "");
  target.scrollIntoView({ block: target.matches("tr") ? "center" : "start" });
  target.tabIndex = -1;
  target.focus({ preventScroll: true });
}

const chosen = () => fields.map((field) => field.value);
byId("controls")?.addEventListener("input", () => filterRows(chosen()));
byId("controls")?.addEventListener("submit", (event) => event.preventDefault());
for (const moment of ["pageshow", "popstate"]) {
  addEventListener(moment, () => filterRows(history.state ?? chosen()));
}

// After the browser has followed the link, so that a cleared filter belongs to the new history entry.
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (link) setTimeout(() => reveal(byId(link.getAttribute("href").slice(1))));
});
if (!history.state) reveal(byId(location.hash.slice(1)));
