// The page is complete without this script, which only shows and drives the controls.
const byId = (id) => document.getElementById(id);
for (const control of document.querySelectorAll("[hidden]")) control.hidden = false;

byId("theme").addEventListener("click", () => {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
});

for (const button of document.querySelectorAll(".code button")) {
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
  });
}

function filterLayers() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const rows = [...byId("rows").tBodies[0].rows];
  for (const row of rows) {
    const [, layer, type, pass, status] = [...row.cells].map((cell) => cell.textContent.toLowerCase());
    row.hidden = !(
      words.every((word) => layer.includes(word) || type.includes(word)) &&
      ["", pass].includes(byId("pass").value) &&
      ["", status].includes(byId("status").value)
    );
  }
  byId("matches").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
}

if (byId("controls")) {
  byId("controls").addEventListener("input", filterLayers);
  filterLayers();
}
