// The CSV that the page saves and opens, and the labels in its cells.

const NONE = "none";
const COLUMNS = ["item", "label", "sample", "digest", "answered"];
const DECIMAL = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const LARGEST = 3.4e38; // of a float32

/** A cell or a file that has no reading, or two. The message is for the user. */
class Unreadable extends Error {}

const fold = text => text.normalize("NFKC").toLowerCase().replace(/[‘’ʼ]/g, "'").replace(/[\s_-]+/g, " ").trim();
const unguarded = cell => cell.replace(/^'(?='*\s*[=+@-])/, "");
const guarded = cell => (/^'*\s*[=+@-]/.test(cell) && !DECIMAL.test(cell) ? `'${cell}` : cell);

function parseNumber(typed) {
  const text = typed.trim().replace("−", "-");
  let plain = text.replace(",", ".");
  if (/^[-+]?[1-9]\d{0,2},\d{3}$/.test(text)) {
    throw new Unreadable(`Does "${text}" mean ${text.replace(",", "")} or ${Number(plain)}? Type one of those.`);
  }
  if (/^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$/.test(text)) plain = text.replaceAll(",", "");
  else if (/^[-+]?[1-9]\d{0,2}(\.\d{3})+,\d+$/.test(text)) plain = text.replaceAll(".", "").replace(",", ".");
  if (!DECIMAL.test(plain)) throw new Unreadable(text ? `"${text}" is not a number.` : "A number is missing.");
  if (Math.abs(plain) > LARGEST) throw new Unreadable(`${text} is too large.`);
  return Number(plain);
}

const classByCell = new Map(job.cells.map((cell, position) => [cell, position]));

function classNamed(text) {
  if (classByCell.has(text)) return classByCell.get(text);
  const near = [...job.classes.keys()].filter(position => fold(job.classes[position]) === fold(text));
  if (near.length !== 1) throw new Unreadable(`"${text}" is not one of the classes.`);
  return near[0];
}

/** The cell for an answer's values: the positions of its classes, or its numbers. */
function cellOf(values) {
  if (job.form === "numbers") return values.join(";");
  if (job.flags) return job.classes.map((_, position) => Number(values.includes(position))).join(";");
  return values.toSorted((a, b) => a - b).map(position => job.cells[position]).join(";") || NONE;
}

/** The reverse, also for a cell that somebody typed. Unless it is `ours`, zeros and ones may be names of classes. */
function valuesOf(cell, ours = true) {
  if (job.form === "one" || job.form === "boxes") return [classNamed(cell)];
  const parts = cell.split(";").map(part => unguarded(part.trim()));
  if (job.form === "numbers") {
    if (job.sized && parts.length !== job.classes.length) {
      throw new Unreadable(`"${cell}" has ${parts.length} numbers for ${job.classes.length} outputs.`);
    }
    return parts.map(parseNumber);
  }
  const areFlags = parts.length === job.classes.length && parts.every(part => part === "0" || part === "1");
  const areNames = job.classes.includes(parts[0]) && new Set(parts).size === parts.length;
  if (areFlags && areNames && !ours) throw new Unreadable(`"${cell}" may name classes, or have a flag for each.`);
  if (areFlags) return [...parts.keys()].filter(position => parts[position] === "1");
  if (fold(cell) !== NONE) return parts.map(classNamed);
  if (job.classes.some(name => fold(name) === NONE)) throw new Unreadable(`"${cell}" may be a class, or no class.`);
  return [];
}

function describe(cell) {
  const values = valuesOf(cell);
  if (job.form === "numbers") return values.join("; ");
  return values.map(position => job.classes[position]).join(" + ") || "None of these";
}

function sheetText() {
  const row = ({item, digest, sample}, entry) => {
    const answered = entry?.time && !entry.skipped ? new Date(entry.time).toISOString() : "";
    return [item, entry?.label ?? "", sample ?? "", digest, answered];
  };
  const rows = [
    COLUMNS,
    ...positions.map(position => row(job.images[position], entryAt(position))),
    ...carried().map(answer => row(answer, answer)),
  ];
  const quoted = cell => `"${guarded(cell).replaceAll('"', '""')}"`;
  return "\ufeff" + rows.map(cells => cells.map(quoted).join(",") + "\r\n").join("");
}

function rowsOf(text, separator) {
  const field = new RegExp(` *(?:"((?:[^"]|"")*)"|([^${separator}\\r\\n]*)) *(${separator}|\\r\\n|\\n|\\r|$)`, "gy");
  const rows = [[]];
  for (const [, quoted, bare, end] of text.matchAll(field)) {
    rows.at(-1).push(unguarded((quoted?.replaceAll('""', '"') ?? bare).trim()));
    if (end !== separator) rows.push([]);
  }
  return rows;
}

/** The rows below the header, by heading. The separator is the one under which there is a header. */
function recordsOf(text) {
  for (const separator of ",;\t") {
    const rows = rowsOf(text, separator);
    const start = rows.findIndex(cells => ["item", "label"].every(name => cells.map(fold).includes(name)));
    if (start < 0) continue;
    const headings = rows[start].map(fold);
    if (headings.includes("confidence")) throw new Unreadable("It holds a model's predictions.");
    const below = rows.slice(start + 1).filter(cells => cells.join() !== rows[start].join());
    if (below.some(cells => cells.slice(headings.length).some(Boolean))) {
      throw new Unreadable("A row has more cells than the header.");
    }
    return below.map(cells => Object.fromEntries(headings.map((name, column) => [name, cells[column] ?? ""])));
  }
  throw new Unreadable('It has no columns "item" and "label".');
}

/** A row with a time and no label is an answer that was taken back. A blank sheet has the digest after the draw. */
function answersIn(text) {
  return recordsOf(text)
    .filter(row => (row.label || row.answered) && (row.item || row.digest))
    .map(row => ({
      item: row.item,
      digest: row.digest || (row.sample?.match(/\bpx[0-9a-f]{16}\b/)?.[0] ?? ""),
      sample: row.sample?.match(/^(train|measure) seed \d+/)?.[0] ?? "",
      label: row.label && cellOf(valuesOf(row.label, Boolean(row.answered))),
      time: Date.parse(row.answered) || 0,
    }));
}

/** The image that an answer is for, or -1. A digest says which image it was, whatever its name is today. */
function positionOf({item, digest}) {
  const named = job.images.findIndex(image => image.item.trim() === item && (!digest || image.digest === digest));
  return named >= 0 ? named : job.images.findIndex(image => image.digest === digest);
}

/** Takes in all of a sheet's answers or none, and says what became of them. */
function openSheet(text, saved) {
  const answers = answersIn(text).map(answer => ({answer: {...answer, saved}, position: positionOf(answer)}));
  const here = answers.filter(({answer, position}) => position >= 0 && answer.label);
  if (!answers.some(({position}) => position >= 0)) throw new Unreadable("It has no answer for any image on this page.");
  for (const {answer, position} of answers) if (position >= 0) mergeAnswer(position, answer);
  const taken = here.filter(({answer, position}) => labelAt(position) === answer.label).length;

  const names = new Set(job.images.map(image => image.item));
  const others = answers.filter(({answer, position}) => position < 0 && answer.label).map(({answer}) => answer);
  // Under a name that another image now has, the answer would be read as that image's.
  carry(others.map(answer => (names.has(answer.item) ? {...answer, item: ""} : answer)));
  return {taken, outdated: here.length - taken, others: others.length};
}

async function textOf(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  try {
    return new TextDecoder(bytes[0] === 0xff ? "utf-16le" : "utf-8", {fatal: true}).decode(bytes);
  } catch {
    throw new Unreadable("It is not saved as UTF-8.");
  }
}
