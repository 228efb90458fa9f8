// Gives each figure a readout of one mark, chosen by mouse, touch or keyboard.
const HINT = "Point at a mark or use the arrow keys. A click or tap holds its figures here.";

function element(name, properties) {
  return Object.assign(document.createElement(name), properties);
}

// The mark under the pointer, if there is one. Anywhere else, as on a line, it is the mark of that column.
const MARK_RADIUS = 9;
function nearest(plot, event) {
  const box = plot.getBoundingClientRect();
  const across = (mark) => Math.abs(box.left + (parseFloat(mark.getAttribute("x")) / 100) * box.width - event.clientX);
  const distance = (mark) => Math.hypot(across(mark), box.top + parseFloat(mark.getAttribute("y")) - event.clientY);
  const marks = [...plot.querySelectorAll(".mark")];
  const least = (measure) => marks.reduce((a, b) => (measure(b) < measure(a) ? b : a));
  const touched = least(distance);
  return plot.closest("#chart") && distance(touched) <= MARK_RADIUS ? touched : least(across);
}

function addReadout(figure) {
  const marks = [...figure.querySelectorAll(".mark")];
  const words = new Map(marks.map((mark) => [mark, mark.querySelector("title").textContent]));
  for (const mark of marks) mark.querySelector("title").remove(); // the tooltip of a page without scripts

  const text = element("output", { textContent: HINT, className: "muted" });
  const link = element("a", { textContent: "Show row", hidden: true });
  const copier = element("button", { textContent: "Copy", hidden: true });
  const back = element("button", { textContent: "\u2190", ariaLabel: "Previous mark" });
  const forth = element("button", { textContent: "\u2192", ariaLabel: "Next mark" });
  const readout = element("div", { className: "readout" });
  readout.append(text, back, forth, copier, link);
  figure.querySelector("figcaption").before(readout);

  const cursor = document.createElementNS(marks[0].namespaceURI, "circle");
  cursor.setAttribute("r", 8);
  cursor.setAttribute("class", "cursor");
  let current = null;
  let held = false; // so that the mouse can cross other marks on its way to the readout

  function show(mark, hold = true) {
    if (!mark) return;
    [current, held] = [mark, hold];
    cursor.setAttribute("cx", mark.getAttribute("x"));
    cursor.setAttribute("cy", mark.getAttribute("y"));
    mark.ownerSVGElement.append(cursor);
    Object.assign(text, { textContent: words.get(mark), className: "" });
    Object.assign(copier, { textContent: "Copy", hidden: false });
    link.hidden = !byId(mark.dataset.row);
    if (!link.hidden) link.href = `#${mark.dataset.row}`;
  }

  function press(event, own) {
    const at = own.indexOf(current);
    const fault = (mark) => mark.querySelector(".fault");
    const actions = {
      ArrowLeft: () => show(own[Math.max(at - 1, 0)]),
      ArrowRight: () => show(own[at + 1]),
      Home: () => show(own[0]),
      End: () => show(own.at(-1)),
      PageUp: () => show(own.slice(0, Math.max(at, 0)).findLast(fault)),
      PageDown: () => show(own.slice(at + 1).find(fault)),
      Enter: () => link.hidden || link.click(),
      Escape: () => (held = false),
    };
    if (event.ctrlKey || event.metaKey) {
      if (event.key === "c" && current) copy(text, copier);
    } else if (event.key in actions && !event.altKey && event.target === event.currentTarget) {
      event.preventDefault();
      actions[event.key]();
    }
  }

  for (const plot of new Set(marks.map((mark) => mark.ownerSVGElement))) {
    const own = marks.filter((mark) => mark.ownerSVGElement === plot);
    plot.tabIndex = 0;
    plot.setAttribute("role", "application");
    plot.classList.toggle("crowded", own.length > 80);
    plot.addEventListener("pointermove", (event) => {
      const mark = nearest(plot, event);
      if (mark !== current && (event.buttons || !held)) show(mark, event.buttons > 0);
    });
    plot.addEventListener("pointerdown", (event) => {
      const mark = nearest(plot, event);
      show(mark, !(held && mark === current && event.pointerType === "mouse"));
    });
    plot.addEventListener("keydown", (event) => press(event, own));
  }
  back.addEventListener("click", () => show(marks[Math.max(marks.indexOf(current) - 1, 0)]));
  forth.addEventListener("click", () => show(marks[marks.indexOf(current) + 1]));
  copier.addEventListener("click", () => copy(text, copier));
}

for (const figure of document.querySelectorAll("figure")) {
  if (figure.querySelector(".mark")) addReadout(figure);
}
