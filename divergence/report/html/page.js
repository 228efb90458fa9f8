// The theme and the Copy buttons. The page is complete without scripts, which only add its controls.
const byId = (id) => document.getElementById(id);
for (const control of document.querySelectorAll("[hidden]")) control.hidden = false;

byId("theme").addEventListener("click", () => {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
});

// Where the browser withholds its clipboard, the text is left selected for the user to copy.
async function copy(source, button) {
  getSelection().selectAllChildren(source);
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected";
  }
}

for (const button of document.querySelectorAll(".code button")) {
  button.addEventListener("click", () => copy(button.previousElementSibling, button));
}
