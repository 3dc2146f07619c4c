// What has been answered. The browser keeps an entry for each image, so a page or tab can only touch the images that
// somebody answers in it. An entry is {label, time}: `label` is the sheet's cell, and is empty for a skipped image.

/** A browser's storage as JSON. What it refuses stays in memory, and `failed` says so. */
class Store {
  failed = false;
  #unstored = new Map();

  constructor(kind, prefix) {
    this.kind = kind;
    this.prefix = `acclimate/${prefix}/`;
  }

  get(key) {
    if (this.#unstored.has(key)) return this.#unstored.get(key);
    try {
      return JSON.parse(window[this.kind].getItem(this.prefix + key));
    } catch {
      return null;
    }
  }

  set(key, value) {
    try {
      window[this.kind].setItem(this.prefix + key, JSON.stringify(value));
      this.#unstored.delete(key);
    } catch {
      this.#unstored.set(key, value);
      this.failed = true;
    }
  }
}

/**
 * Chromium silently cuts a page off from a storage that it opens too early, and then keeps none of its answers.
 * IndexedDB replies only once the browser has registered the page, and its reply is all that is needed.
 */
async function storageIsReady() {
  try {
    await indexedDB.databases();
  } catch {
    // Storage is turned off, which `Store` reports.
  }
}

const stored = new Store("localStorage", job.question);
const thisTab = new Store("sessionStorage", job.page);
const positions = [...job.images.keys()];

const entryAt = position => stored.get(job.images[position].key);
const labelAt = position => entryAt(position)?.label ?? "";
const sameEntry = (one, other) => one?.time === other?.time && one?.label === other?.label;

function stateAt(position) {
  const entry = entryAt(position);
  if (entry?.label) return "labelled";
  return entry?.skipped ? "skipped" : "open";
}

/** The new entry is later than the one that it replaces, even if the clock was set back. */
function write(position, entry) {
  const before = entryAt(position);
  const after = {...entry, saved: undefined, time: Math.max(Date.now(), (before?.time ?? 0) + 1)};
  stored.set(job.images[position].key, after);
  return after;
}

const undoable = () => thisTab.get("changes") ?? [];

function change(position, entry) {
  const before = entryAt(position) ?? {label: ""};
  const after = write(position, entry);
  thisTab.set("changes", [...undoable(), {position, before, after}].slice(-200));
}

/** Takes back this tab's last change, unless the image has been answered again elsewhere. */
function undoChange() {
  const changes = undoable();
  const {position, before, after} = changes.pop();
  const undone = sameEntry(entryAt(position), after);
  if (undone) {
    const restored = write(position, before);
    const previous = changes.findLast(earlier => earlier.position === position);
    if (previous && sameEntry(previous.after, before)) previous.after = restored;
  }
  thisTab.set("changes", changes);
  return {position, undone};
}

/**
 * Whether a sheet's answer replaces an entry. Its time is 0 if it was typed into a spreadsheet. A correction made
 * there keeps the time of the answer, so then the sheet that was `saved` last decides.
 */
function supersedes(answer, entry) {
  if (!entry || entry.skipped) return true;
  if (answer.time === entry.time) return answer.saved > (entry.saved ?? 0);
  return answer.time > entry.time || (!answer.time && !entry.label && answer.saved > entry.time);
}

/** Takes in a sheet's answer, unless a later one stands. */
function mergeAnswer(position, {label, time, saved}) {
  const answer = {label, time, saved};
  if (supersedes(answer, entryAt(position))) stored.set(job.images[position].key, answer);
}

/** The answers for images that are not on this page. They go into every sheet that it saves. */
const carried = () => stored.get(`carried/${job.page}`) ?? [];

function carry(answers) {
  const nameOf = answer => answer.item || answer.digest;
  const known = new Map(carried().map(answer => [nameOf(answer), answer]));
  for (const answer of answers) {
    if (supersedes(answer, known.get(nameOf(answer)))) known.set(nameOf(answer), answer);
  }
  stored.set(`carried/${job.page}`, [...known.values()]);
}
