"use strict";
// Every label and token goes in as text, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const tokens = new Map(data.tokens);
const keys = ["model", "test", "condition", "error"];
const picker = (key) => document.getElementById("pick-" + key);
const spaced = (text) => text.replaceAll("_", " ");
const choices = document.getElementById("choices");
let shown = [];
let position = 0;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function circles(output) {
  return output.split(" ").filter(Boolean).map((name) => {
    const [fill, ink, letter] = tokens.get(name);
    const circle = element("span", letter);
    Object.assign(circle, { className: "circle", title: name });
    Object.assign(circle.style, { background: fill, color: ink });
    return circle;
  });
}

function pairs(rows) {
  return element("table", ...rows.map(([words, output, depth]) => {
    const left = element("td", words);
    left.style.paddingLeft = 14 * (depth || 0) + "px";
    return element("tr", left, element("td", ...circles(output)));
  }));
}

function titled(title, content) {
  return [element("h3", title), content];
}

function draw() {
  const failure = shown[position];
  const place = document.getElementById("case");
  document.getElementById("position").textContent =
    failure ? `${position + 1} of ${shown.length}` : "No failures to show.";
  if (!failure) return place.replaceChildren();
  const [support, rules] = data.supports[failure.support];
  const fairness = { 1: "The support determines this query.", 0: "The support does not determine this query." };
  const status = failure.status === "ok" ? "" : ` (${failure.status})`;
  const outputs = [failure.target, failure.prediction, ...support.map((pair) => pair[1])];
  const used = [...new Set(outputs.join(" ").split(" ").filter(Boolean))].sort();
  const columns = element(
    "div",
    element(
      "div",
      ...titled(failure.input, pairs([["target", failure.target], ["answer" + status, failure.prediction]])),
      ...(failure.parse.length ? titled("Parse", pairs(failure.parse.map(([depth, ...pair]) => [...pair, depth]))) : []),
      ...(failure.reply ? titled("Reply", element("pre", failure.reply)) : []),
    ),
    element("div", ...titled("Support", pairs(support))),
    element(
      "div",
      ...(rules.length ? titled("Hidden grammar", element("pre", rules.join("\n"))) : []),
      ...titled("Colours", pairs(used.map((name) => [name, name]))),
    ),
  );
  columns.className = "columns";
  const where = ` by ${failure.label} in ${failure.test}, episode ${failure.episode}. `;
  place.replaceChildren(element("p", element("b", spaced(failure.error)), where, fairness[failure.determined] || ""), columns);
}

// The address holds the choice of failure, so that a link, Back and a reload all lead to it.
function follow() {
  const wanted = new URLSearchParams(location.hash.slice(1));
  const hidden = hiddenMarks();
  shown = data.cases.filter((failure) => !hidden.includes(failure.mark) || failure.model === wanted.get("model"));
  if (chosenQueries() === "determined") shown = shown.filter((failure) => failure.determined !== "0");
  // Each list offers only what the choices to its left leave.
  for (const key of keys) {
    const values = [...new Set(shown.map((failure) => failure[key]))];
    const chosen = values.includes(wanted.get(key)) ? wanted.get(key) : "";
    const label = key === "error" ? spaced : String;
    picker(key).replaceChildren(new Option("all", ""), ...values.map((value) => new Option(label(value), value)));
    picker(key).value = chosen;
    if (wanted.get(key)) shown = shown.filter((failure) => failure[key] === wanted.get(key));
  }
  // The cells of different sweeps have the same names.
  picker("condition").disabled = !picker("test").value && !picker("condition").value;
  position = Math.max(0, Math.min(shown.length, parseInt(wanted.get("case")) || 1) - 1);
  draw();
  return [...keys, "case"].some((key) => wanted.has(key));
}

function goTo(number) {
  const chosen = keys.map((key) => [key, picker(key).value]).filter(([, value]) => value);
  history.pushState(null, "", "#" + new URLSearchParams([...chosen, ["case", number + 1]]));
  follow();
}

function arrive() {
  if (follow()) document.getElementById("failures").scrollIntoView();
}

function chosenQueries() {
  return choices.elements.queries?.value;
}

function hiddenMarks() {
  return [...choices.querySelectorAll("[name=learner]:not(:checked)")].map((box) => box.value);
}

const drawings = new Map([...document.images].map((image) => [image, image.src]));

// A figure stays an image, in which nothing can run, so it is drawn again without those learners.
function without(source, marks) {
  const bytes = Uint8Array.from(atob(source.split(",")[1]), (letter) => letter.charCodeAt(0));
  const drawing = new DOMParser().parseFromString(new TextDecoder().decode(bytes), "image/svg+xml");
  for (const part of drawing.querySelectorAll(marks.map((mark) => `[id="${mark}"]`).join())) {
    // Hidden and not removed, as it may define a marker that another learner uses.
    part.setAttribute("visibility", "hidden");
  }
  return "data:image/svg+xml," + encodeURIComponent(new XMLSerializer().serializeToString(drawing));
}

function applyChoices() {
  const hidden = hiddenMarks();
  for (const part of document.querySelectorAll("[data-of]")) {
    part.hidden = part.dataset.of.split(" ").some((mark) => hidden.includes(mark));
  }
  for (const [image, source] of drawings) image.src = hidden.length ? without(source, hidden) : source;
  for (const part of chosenQueries() ? document.querySelectorAll("[data-queries]") : []) {
    part.hidden = part.dataset.queries !== chosenQueries();
  }
  fitBoxes();
}

// A table that fits the page needs no box of its own, and its header then sticks to the window.
function fitBoxes() {
  const boxes = [...document.querySelectorAll(".scroll")];
  const fits = boxes.map((box) => box.firstElementChild.offsetWidth <= box.offsetWidth);
  boxes.forEach((box, place) => box.classList.toggle("fits", fits[place]));
  const isSticky = getComputedStyle(choices).position === "sticky";
  document.body.style.setProperty("--choices", `${isSticky ? choices.offsetHeight : 0}px`);
}

function readChoices() {
  const asked = new URLSearchParams(location.search);
  for (const input of choices.querySelectorAll("input")) {
    if (input.name === "learner") input.checked = !asked.getAll("hide").includes(input.value);
    else input.checked = asked.has("queries") ? input.value === asked.get("queries") : input.defaultChecked;
  }
  applyChoices();
  follow();
}

choices.addEventListener("change", () => {
  applyChoices();
  follow();
  const queries = chosenQueries() ? [["queries", chosenQueries()]] : [];
  const chosen = new URLSearchParams([...queries, ...hiddenMarks().map((mark) => ["hide", mark])]);
  history.replaceState(null, "", `?${chosen}${location.hash}`);
});
for (const key of keys) picker(key).addEventListener("change", () => goTo(0));
for (const [id, step] of [["previous", -1], ["next", 1]]) {
  const count = () => Math.max(1, shown.length);
  document.getElementById(id).addEventListener("click", () => goTo((position + step + count()) % count()));
}
addEventListener("hashchange", arrive);
addEventListener("popstate", readChoices);
new ResizeObserver(fitBoxes).observe(document.body);

let folded = [];
addEventListener("beforeprint", () => {
  folded = [...document.querySelectorAll("details:not([open])")];
  for (const part of folded) part.open = true;
});
addEventListener("afterprint", () => {
  for (const part of folded) part.open = false;
});

readChoices();
// Not before the figures have their sizes, or the failures would move away again.
addEventListener("load", arrive);
