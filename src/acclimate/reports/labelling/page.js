// The two views, one image and the review of all, and the way from each image to the next.

const MOST_RECENT = 14;
const REPEATING = ["Tab", "ArrowUp", "ArrowDown", "PageUp", "PageDown"];
const DOUBLE_CLICK = 250; // milliseconds
const NOUN = job.form === "boxes" ? "box" : "image";

const zoom = new Zoom(get("stage"), get("photo"));
const form = formFor(record);
let current = null; // the position of the image in view, or null in the review
let seen = null; // its entry, as it was shown
let fromReview = false;
let recordedAt = -Infinity; // when the last answer brought this image into view

const inState = state => positions.filter(position => stateAt(position) === state);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : noun === "box" ? "es" : "s"}`;

function pictureAt(position, small = false) {
  const {photo, box} = job.images[position];
  const url = (small && get(`thumbnail-${photo}`).textContent) || get(`photo-${photo}`).textContent;
  return box ? withBoxes(position, url, small) : url;
}

function nameAt(position) {
  const {photo, box} = job.images[position];
  return box ? `box ${boxesOf(photo).indexOf(position) + 1} of photo ${photo + 1}` : `image ${position + 1}`;
}

/** Whether the image has been in view for so many milliseconds. If not, the page says that it took no answer. */
function hasBeenSeen(least) {
  const seen = performance.now() - recordedAt >= least;
  if (!seen) say(`That came too soon after the last answer, so ${nameAt(current)} has none yet.`, true);
  return seen;
}

function say(text, warning = false) {
  get("message").textContent = text;
  get("message").classList.toggle("warning", warning);
}

function captionAt(position) {
  const state = stateAt(position);
  if (state === "labelled") return describe(labelAt(position));
  return state === "skipped" ? "Skipped" : "To do";
}

function tile(position) {
  const caption = captionAt(position);
  const onclick = () => {
    fromReview = current === null;
    say("");
    show(position);
  };
  return element(
    "button",
    {className: `tile ${stateAt(position)}`, title: `${nameAt(position)}: ${caption}`, onclick},
    element("img", {loading: "lazy", alt: nameAt(position), src: pictureAt(position, true)}),
    element("span", {}, caption),
  );
}

function drawProgress() {
  const labelled = inState("labelled").length;
  const skipped = inState("skipped").length;
  get("count").textContent = `${labelled} of ${positions.length} ${NOUN === "box" ? "boxes answered" : "labelled"}`;
  get("skips").textContent = skipped ? `${skipped} skipped` : "";
  get("review").disabled = current === null;
  Object.assign(get("progress"), {max: positions.length || 1, value: labelled});
  get("undo").disabled = !undoable().length;
  get("undo-last").disabled = !undoable().length;
  get("unkept").hidden = !stored.failed;
  get("work").hidden = current === null;
  get("overview").hidden = current !== null;

  const times = positions.map(position => entryAt(position)?.time);
  const done = positions.filter(position => stateAt(position) !== "open");
  done.sort((a, b) => times[b] - times[a] || b - a);
  get("recent").replaceChildren(...done.slice(0, MOST_RECENT).map(tile));
}

function show(position) {
  current = position;
  seen = entryAt(position);
  drawProgress();
  zoom.show(pictureAt(position));
  get("place").textContent = `Image ${position + 1}`;
  get("size").textContent = job.photos[job.images[position].photo].caption;
  get("recorded").hidden = !seen?.label;
  get("answer").textContent = `Recorded: ${captionAt(position)}`;
  form.show(seen?.label ? valuesOf(seen.label) : [], position);
}

function drawGrid() {
  const wanted = get("filter").value;
  const captions = positions.map(captionAt);
  const groups = Map.groupBy(positions, position => captions[position]);
  const options = [...groups].map(([caption, members]) => new Option(`${caption} (${members.length})`, caption));
  options.sort((a, b) => a.value.localeCompare(b.value, "en", {numeric: true}));
  get("filter").replaceChildren(new Option("All images", ""), ...options);
  get("filter").value = groups.has(wanted) ? wanted : "";
  get("grid").replaceChildren(...(groups.get(wanted) ?? positions).map(tile));
}

function review() {
  current = null;
  fromReview = false;
  drawProgress();
  drawGrid();
  const open = inState("open");
  const skipped = inState("skipped");
  let advice = `Every ${NOUN} has an answer. Click one to change it, then save the CSV and give it as --labels.`;
  if (open.length) advice = `${counted(open.length, NOUN)} to go. You can save now, and go on later.`;
  if (skipped.length) advice = `${skipped.length} skipped. Each skip weakens the result, so look again.`;
  get("advice").textContent = advice;
  get("retry").hidden = !skipped.length;
  get("resume").hidden = !open.length;
}

/** Always the first image without an answer, since only an unbroken run from the top is a random sample. */
function advance() {
  let next = inState("open")[0];
  if (seen?.skipped) next = inState("skipped").find(position => position > current) ?? next;
  if (next === undefined || fromReview) review();
  else show(next);
}

/** Makes a change to the image in view, unless that would replace an answer that the user has not seen. */
function submit(entry) {
  if (labelAt(current) && !sameEntry(entryAt(current), seen)) {
    say("This image was answered in another tab, so nothing was changed.", true);
    show(current);
    return false;
  }
  change(current, entry);
  return true;
}

function record(values) {
  if (!submit({label: cellOf(values)})) return;
  const {photo, box} = job.images[current];
  const ended = box && boxesOf(photo).every(position => stateAt(position) !== "open");
  say(ended ? `Photo ${photo + 1} is done.` : `Recorded ${nameAt(current)}.`);
  recordedAt = performance.now();
  advance();
}

function skip() {
  if (stateAt(current) === "open") change(current, {label: "", skipped: true});
  say(labelAt(current) ? "" : `Skipped ${nameAt(current)}.`);
  advance();
}

function clear() {
  if (submit({label: ""})) show(current);
}

function undo() {
  if (!undoable().length) return;
  const {position, undone} = undoChange();
  say(undone ? `Undid ${nameAt(position)}.` : "This image was answered again elsewhere, and that stands.", !undone);
  fromReview = false;
  show(position);
}

function start() {
  const [first] = inState("open");
  fromReview = false;
  if (first === undefined) review();
  else show(first);
}

function startAfresh() {
  const answered = positions.filter(position => stateAt(position) !== "open");
  if (!confirm(`Clear ${counted(answered.length, "answer")} in this browser? A CSV that you saved is not changed.`)) return;
  for (const position of answered) write(position, {label: ""});
  stored.set(`carried/${job.page}`, []);
  thisTab.set("changes", []);
  say("");
  start();
}

function save() {
  const href = URL.createObjectURL(new Blob([sheetText()], {type: "text/csv"}));
  element("a", {href, download: "labels.csv"}).click();
  say(`Your browser is saving labels.csv, with ${counted(inState("labelled").length + carried().length, "answer")}.`);
}

async function openFile(file) {
  try {
    const {taken, outdated, others} = openSheet(await textOf(file), file.lastModified);
    const sentences = [`Took ${counted(taken, "answer")} from ${file.name}.`];
    if (outdated) sentences.push(`For ${counted(outdated, "image")}, what was done in this browser stands.`);
    if (others) sentences.push(`${counted(others, "answer")} for other images will be saved too.`);
    say(sentences.join(" "));
    start();
  } catch (error) {
    say(`Nothing was taken from ${file.name}. ${error.message} Try: acclimate label --labels`, true);
  }
}

/** Whether the page used the key. */
function press(event) {
  const onControl = event.target.matches("button, select");
  if (onControl && (event.key === "Enter" || event.key === " ")) return false;
  if (event.key === "ArrowLeft" && (current === null || !form.typed)) undo();
  else if (current === null) return false;
  else if (event.key === "ArrowRight" && !form.typed) skip();
  else if (form.key(event)) return true;
  else if (event.key === "Enter") form.confirm();
  else if (event.key === "PageUp") zoom.by(2);
  else if (event.key === "PageDown") zoom.by(0.5);
  else return false;
  return true;
}

document.onkeydown = event => {
  if ((event.ctrlKey || event.metaKey) && event.key === "s") {
    event.preventDefault();
    save();
  }
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  // A key that is held down would answer images that nobody has seen.
  const harmless = form.typed ? event.key !== "Enter" : REPEATING.includes(event.key);
  if ((event.repeat && !harmless) || press(event)) event.preventDefault();
};

// So would the second click of a double click.
let clickedAt = -Infinity;
document.addEventListener("click", event => {
  if (!event.detail || !event.target.closest("#choices button, #record")) return;
  const clickedAgain = event.timeStamp - clickedAt < DOUBLE_CLICK;
  if (clickedAgain && !hasBeenSeen(DOUBLE_CLICK)) event.stopPropagation();
  else clickedAt = event.timeStamp;
}, true);

// A clicked button that kept the focus would take the next Enter.
document.onmousedown = event => {
  if (!event.target.closest("button, #stage")) return;
  event.preventDefault();
  if (document.activeElement.matches("button")) document.activeElement.blur();
};

get("record").onclick = () => form.confirm();
get("skip").onclick = skip;
get("clear").onclick = clear;
get("undo").onclick = undo;
get("undo-last").onclick = undo;
get("review").onclick = review;
get("retry").onclick = () => show(inState("skipped")[0]);
get("resume").onclick = start;
get("afresh").onclick = startAfresh;
get("filter").onchange = drawGrid;
get("zoom-in").onclick = () => zoom.by(2);
get("zoom-out").onclick = () => zoom.by(0.5);
get("save").onclick = save;
get("open").onclick = () => get("file").click();
get("file").onchange = async () => {
  for (const file of get("file").files) await openFile(file);
  get("file").value = "";
};
document.ondragover = event => event.preventDefault();
document.ondrop = async event => {
  event.preventDefault();
  for (const file of [...event.dataTransfer.files]) await openFile(file);
};

window.onbeforeunload = event => {
  if (stored.failed) event.preventDefault();
};

// Listening to the storage opens it, so that waits too.
storageIsReady().then(() => {
  // Another tab's answers show at once, but the image in view stays, since a key may be on its way.
  window.onstorage = () => (current === null ? review() : drawProgress());
  for (const [position, image] of job.images.entries()) {
    const label = image.label && cellOf(valuesOf(image.label));
    if (label || image.time) mergeAnswer(position, {...image, label, saved: job.saved});
  }
  carry(job.carried.map(answer => ({...answer, saved: job.saved})));
  if (!inState("labelled").length) say("Skip as few as you can. To go on from earlier answers, open their CSV.");
  start();
});
