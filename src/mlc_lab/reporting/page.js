"use strict";
// Every label and token goes in as text, never as markup.
let data = { cases: [], files: {} };
let tokens;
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

// Circles for the colours and other short tokens. Longer ones would only be numbers, so stay text.
const hasCircles = (output) => output.split(" ").every((name) => !name || !/^\d+$/.test(tokens.get(name)[2]));

function circles(output) {
  if (!hasCircles(output)) return [output];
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
    element("div", ...(support.length ? titled("Support", pairs(support)) : [])),
    element(
      "div",
      ...(rules.length ? titled("Hidden grammar", element("pre", rules.join("\n"))) : []),
      ...(hasCircles(used.join(" ")) ? titled("Colours", pairs(used.map((name) => [name, name]))) : []),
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

// A new choice in one list clears those to its right, which offered only what the old one left.
function goTo(number, changed = keys.at(-1)) {
  const chosen = keys.slice(0, keys.indexOf(changed) + 1).map((key) => [key, picker(key).value]).filter(([, value]) => value);
  history.pushState(null, "", "#" + new URLSearchParams([...chosen, ["case", number + 1]]));
  follow();
}

function arrive() {
  for (const box of document.querySelectorAll(":popover-open")) box.hidePopover();
  if (follow()) return document.getElementById("failures").scrollIntoView();
  // A link may lead into a folded part, or to a row of the other choice of queries.
  const name = decodeURIComponent(location.hash.slice(1)).replace(/:(all|determined):/, `:${chosenQueries()}:`);
  const target = document.getElementById(name) || document.querySelector(":target");
  for (let part = target?.closest("details"); part; part = part.parentElement.closest("details")) part.open = true;
  fitBoxes();
  target?.scrollIntoView();
  // A box that scrolls by itself holds the table's header, so its top must show too.
  target?.closest(".scroll:not(.fits)")?.scrollIntoView();
}

function chosenQueries() {
  return choices.elements.queries?.value;
}

function hiddenMarks() {
  return [...choices.querySelectorAll("[name=learner]:not(:checked)")].map((box) => box.value);
}

async function unpack() {
  const bytes = Uint8Array.from(atob(document.getElementById("data").textContent), (letter) => letter.charCodeAt(0));
  data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  tokens = new Map(data.tokens);
  for (const link of document.querySelectorAll("a[data-file]")) {
    link.href = URL.createObjectURL(new Blob([data.files[link.dataset.file]], { type: "application/octet-stream" }));
  }
  await drawFigures();
}

// A figure stays an image, in which nothing can run, so it is drawn again without those learners.
function without(source, marks) {
  const drawing = new DOMParser().parseFromString(source, "image/svg+xml");
  for (const part of drawing.querySelectorAll(marks.map((mark) => `[id="${mark}"]`).join())) {
    // Hidden and not removed, as it may define a marker that another learner uses.
    part.setAttribute("visibility", "hidden");
  }
  return new XMLSerializer().serializeToString(drawing);
}

function drawFigures() {
  const hidden = hiddenMarks();
  const images = [...document.images].filter((image) => image.dataset.file in data.files);
  for (const image of images) {
    const source = data.files[image.dataset.file];
    image.src = "data:image/svg+xml," + encodeURIComponent(hidden.length ? without(source, hidden) : source);
  }
  return Promise.allSettled(images.map((image) => image.decode()));
}

function applyChoices() {
  const hidden = hiddenMarks();
  for (const part of document.querySelectorAll("[data-of]")) {
    part.hidden = part.dataset.of.split(" ").some((mark) => hidden.includes(mark));
  }
  for (const answer of document.querySelectorAll(".answers li, .order")) answer.hidden = !answer.querySelector("span:not([hidden])");
  for (const part of chosenQueries() ? document.querySelectorAll("[data-queries]") : []) {
    part.hidden = part.dataset.queries !== chosenQueries();
  }
  fitBoxes();
}

// Each choice of queries has its own copy of a part. The new one takes over what was unfolded,
// and the section at the top of the window stays where it is.
function switchQueries() {
  const top = [...document.querySelectorAll("section")].find((part) => part.checkVisibility() && part.getBoundingClientRect().bottom > 80);
  const before = top?.getBoundingClientRect().top;
  for (const part of document.querySelectorAll(`[data-queries="${chosenQueries()}"]`)) {
    const folds = part.parentElement.querySelector(":scope > [data-queries]:not([hidden])").querySelectorAll("details");
    part.querySelectorAll("details").forEach((fold, place) => (fold.open = folds[place]?.open));
  }
  applyChoices();
  if (top) scrollBy(0, top.getBoundingClientRect().top - before);
}

// A table that fits the page needs no box of its own, and its header then sticks to the window.
function fitBoxes() {
  const boxes = [...document.querySelectorAll(".scroll")];
  const fits = boxes.map((box) => box.firstElementChild.offsetWidth <= box.offsetWidth);
  boxes.forEach((box, place) => box.classList.toggle("fits", fits[place]));
  const isSticky = getComputedStyle(choices).position === "sticky";
  document.documentElement.style.setProperty("--choices", `${isSticky ? choices.offsetHeight : 0}px`);
}

function readChoices() {
  const asked = new URLSearchParams(location.search);
  for (const input of choices.querySelectorAll("input")) {
    if (input.name === "learner") input.checked = !asked.getAll("hide").includes(input.value);
    else input.checked = asked.has("queries") ? input.value === asked.get("queries") : input.defaultChecked;
  }
  applyChoices();
  drawFigures();
  follow();
}

choices.addEventListener("change", (event) => {
  if (event.target.name === "queries") switchQueries();
  else {
    applyChoices();
    drawFigures();
  }
  follow();
  const queries = chosenQueries() ? [["queries", chosenQueries()]] : [];
  const chosen = new URLSearchParams([...queries, ...hiddenMarks().map((mark) => ["hide", mark])]);
  history.replaceState(null, "", `?${chosen}${location.hash}`);
});
for (const key of keys) picker(key).addEventListener("change", () => goTo(0, key));
for (const [id, step] of [["previous", -1], ["next", 1]]) {
  const count = () => Math.max(1, shown.length);
  document.getElementById(id).addEventListener("click", () => goTo((position + step + count()) % count()));
}
addEventListener("hashchange", arrive);
// A link to the present address changes no hash.
addEventListener("click", ({ target }) => target.closest("a")?.href === location.href && setTimeout(arrive));
addEventListener("popstate", readChoices);
new ResizeObserver(fitBoxes).observe(document.body);

readChoices();
// Not before the figures have their sizes, or the place would move away again.
unpack().then(() => {
  arrive();
  document.body.dataset.ready = "";
});
