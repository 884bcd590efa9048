const element = (id) => document.getElementById(id);
const WHITE = [255, 255, 255], RED = [178, 24, 43], BLUE = [33, 102, 172], PALE = [225, 225, 225], BLACK = [0, 0, 0];
const WHOLES = [[0, 114, 178], [230, 159, 0], [0, 158, 115], [204, 121, 167], [213, 94, 0], [86, 180, 233]];
const FIRST_SHOWN = 6; // routers
let set, example, shown;

const mix = (from, to, share) => `rgb(${from.map((value, n) => Math.round(value + share * (to[n] - value)))})`;
const strength = (level) => Math.max(-1, Math.min(1, (level - scale.uniform) / scale.doubling / Math.log2(scale.reach)));
const heat = (amount) => mix(WHITE, amount < 0 ? BLUE : RED, Math.abs(amount));
const names = (labels) => labels.map((label) => set.classes[label]).join(", ");

function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function paint(width, height, painter) {
  const canvas = make("canvas", { width, height });
  painter(canvas.getContext("2d"));
  return canvas;
}

const captioned = (picture, text, className = "") => make("figure", {}, picture, make("figcaption", { className }, text));
const photograph = (scene) => make("img", { src: `data:image/png;base64,${scene.picture}`, alt: "The input", style: "image-rendering: pixelated" });

// At the chosen pass: for each class, a level for each place.
function levelsOf({ levels, shape: [passes, classes, height, width] }) {
  const all = Uint8Array.from(atob(levels), (character) => character.charCodeAt(0));
  const start = (Math.min(element("pass").value, passes) - 1) * classes, places = height * width;
  return Array.from({ length: classes }, (_, n) => all.subarray((start + n) * places, (start + n + 1) * places));
}

function classMaps(scene, routed) {
  const [, , height, width] = routed.shape;
  const maps = levelsOf(routed).map((levels, n) => {
    const map = paint(12 * width, 12 * height, (pen) => levels.forEach((level, place) => {
      pen.fillStyle = heat(strength(level));
      pen.fillRect(12 * (place % width), 12 * Math.floor(place / width), 12, 12);
    }));
    return captioned(map, set.classes[routed.classes[n]], scene.labels.includes(routed.classes[n]) ? "true" : "");
  });
  return make("div", { className: "maps" }, captioned(photograph(scene), "input"), ...maps);
}

const colourOf = (scene, whole) => (scene.labels.includes(whole) ? WHOLES[scene.labels.indexOf(whole) % WHOLES.length] : BLACK);

// The picture, with a dot on each patch. `wholeOf` gives a child's class, and how strongly it is sent there.
function patches(scene, wholeOf) {
  const [, , height, width] = set.routers[0].examples[0].shape, side = 480;
  const marks = paint(side, side, (pen) => scene.wholes.forEach((_, patch) => {
    const [whole, amount] = wholeOf(patch);
    if (whole < 0) return;
    Object.assign(pen, { fillStyle: mix(PALE, colourOf(scene, whole), amount), strokeStyle: "white", lineWidth: 2 });
    pen.beginPath();
    pen.arc((side * ((patch % width) + 0.5)) / width, (side * (Math.floor(patch / width) + 0.5)) / height, side / width / 4, 0, 2 * Math.PI);
    pen.fill();
    pen.stroke();
  }));
  marks.style.background = `url(data:image/png;base64,${scene.picture}) center / 100% 100%`;
  return marks;
}

function dots(scene, wholeOf) {
  if (scene.picture) return patches(scene, wholeOf);
  const side = 480, ends = [0, 1].map((axis) => scene.places.map((place) => place[axis])).map((all) => [Math.min(...all), Math.max(...all)]);
  const span = Math.max(...ends.map(([least, most]) => most - least)) || 1;
  return paint(side, side, (pen) => scene.places.forEach((place, child) => {
    const [x, y] = place.map((value, axis) => side * (0.5 + (0.88 * (value - (ends[axis][0] + ends[axis][1]) / 2)) / span));
    const [whole, amount] = wholeOf(child);
    Object.assign(pen, { font: "17px sans-serif", textAlign: "center", textBaseline: "middle", strokeStyle: "#999", lineWidth: 2 });
    pen.beginPath();
    pen.arc(x, side - y, scene.wholes?.[child] < 0 ? 7 : 16, 0, 2 * Math.PI);
    if (scene.wholes?.[child] < 0) return pen.stroke();
    pen.fillStyle = mix(PALE, colourOf(scene, whole), amount);
    pen.fill();
    pen.fillStyle = amount > 0.6 ? "white" : "#444";
    if (amount > 0) pen.fillText(whole, x, side - y + 1);
  }));
}

const truth = (scene) => dots(scene, (child) => (scene.wholes ? [scene.wholes[child], 1] : [-1, 0]));

function assignment(scene, routed) {
  const byClass = levelsOf(routed);
  return dots(scene, (child) => {
    const levels = byClass.map((own) => own[child]), largest = Math.max(...levels);
    return [routed.classes[levels.indexOf(largest)], Math.max(0, strength(largest))];
  });
}

function draw() {
  const scene = set.scenes[example], routers = set.routers.filter((router) => shown.has(router));
  const said = (router) => `${router.name} predicts ${names(router.examples[example].predicted.toSorted((a, b) => a - b))}`;
  const source = (router) => `Run ${router.run}, with a test accuracy of ${(100 * router.accuracy).toFixed(1)}%.`;
  const hasMaps = Boolean(scene.picture && !scene.wholes);
  const panels = hasMaps
    ? routers.flatMap((router) => [make("h3", { title: source(router) }, said(router)), classMaps(scene, router.examples[example])])
    : [captioned(truth(scene), `The truth: ${names(scene.labels.toSorted((a, b) => a - b))}`, "true"),
       ...routers.map((router) => Object.assign(captioned(assignment(scene, router.examples[example]), said(router)), { title: source(router) }))];
  element("panels").replaceChildren(...panels);
  element("panels").className = hasMaps ? "" : "scenes";
  element("for-images").hidden = !hasMaps;
  element("for-capsules").hidden = hasMaps;
  element("pass-number").value = `${element("pass").value} of ${element("pass").max}`;
  [...element("examples").children].forEach((button, n) => (button.ariaPressed = n === example));
}

// The address holds the whole view, so a view has a link, and Back returns to it.
function show() {
  const view = new URLSearchParams(location.hash.slice(1));
  set = sets[view.get("set")] ?? sets[0];
  example = set.scenes[view.get("example")] ? Number(view.get("example")) : 0;
  const numbers = view.get("routers")?.split(".");
  shown = new Set(set.routers.filter((_, n) => (numbers ? numbers.includes(String(n)) : n < FIRST_SHOWN)));
  element("set").selectedIndex = sets.indexOf(set);
  element("pass").max = Math.max(...set.routers.map((router) => router.examples[0].shape[0]));
  element("pass").value = view.get("pass") ?? element("pass").max;
  element("examples").replaceChildren(...set.scenes.map((scene, n) =>
    make("button", { ariaLabel: `Example ${n + 1}`, onclick: () => ((example = n), change()) }, scene.picture ? photograph(scene) : truth(scene))));
  element("routers").replaceChildren(...set.routers.map((router) => {
    const onchange = () => (shown.delete(router) || shown.add(router), change());
    return make("label", {}, make("input", { type: "checkbox", checked: shown.has(router), onchange }), router.name);
  }));
  draw();
}

function change() {
  const routers = set.routers.flatMap((router, n) => (shown.has(router) ? [n] : [])).join(".");
  history.replaceState(null, "", `#${new URLSearchParams({ set: sets.indexOf(set), example, pass: element("pass").value, routers })}`);
  draw();
}

const legend = element("legend").getContext("2d"), { width, height } = legend.canvas;
for (let x = 0; x < width; x++) {
  legend.fillStyle = heat((2 * x) / (width - 1) - 1);
  legend.fillRect(x, 0, 1, height);
}
element("set").append(...sets.map((own) => make("option", {}, own.name)));
element("set").onchange = ({ target }) => (location.hash = `set=${target.selectedIndex}`);
element("pass").oninput = change;
addEventListener("hashchange", show);
addEventListener("pageshow", show);
