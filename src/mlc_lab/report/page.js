"use strict";
// Every label and token goes in as text, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const tokens = new Map(data.tokens);
const keys = ["model", "test", "condition", "error"];
const picker = (key) => document.getElementById("pick-" + key);
const spaced = (text) => text.replaceAll("_", " ");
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
  const where = ` by ${failure.model} in ${failure.test}, episode ${failure.episode}. `;
  place.replaceChildren(element("p", element("b", spaced(failure.error)), where, fairness[failure.determined] || ""), columns);
}

// Each list offers only what the choices to its left leave.
function filter() {
  shown = data.cases;
  for (const key of keys) {
    const values = [...new Set(shown.map((failure) => failure[key]))];
    const chosen = values.includes(picker(key).value) ? picker(key).value : "";
    const label = key === "error" ? spaced : String;
    picker(key).replaceChildren(new Option("all", ""), ...values.map((value) => new Option(label(value), value)));
    picker(key).value = chosen;
    if (chosen) shown = shown.filter((failure) => failure[key] === chosen);
  }
  position = 0;
  draw();
}

for (const key of keys) picker(key).addEventListener("change", filter);
for (const [id, step] of [["previous", -1], ["next", 1]]) {
  document.getElementById(id).addEventListener("click", () => {
    position = (position + step + shown.length) % Math.max(1, shown.length);
    draw();
  });
}
filter();
