// The ways to enter an answer. Each form has `show(values)` for an image and what it has recorded, `key(event)`, which
// says whether it used the key, `confirm()` for Enter, and `typed`. It hands an answer's values to `record`.

const MOST_KEYS = 12;
const MOST_LISTED = 60;
const TO_SEE_NOTHING = 700; // milliseconds
const SPARE_LETTERS = "abcdefghijklmnopqrstuvwxyz";

const get = id => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** On a touch screen, focus would raise a keyboard over the photo that nobody asked for. */
function offerTyping(input) {
  if (!matchMedia("(pointer: coarse)").matches) input.focus({preventScroll: true});
}

/** One class, which is recorded at once, or several, which Enter records. */
class ClassForm {
  many = job.form === "many";
  chosen = new Set();

  constructor(record) {
    this.record = record;
    get("record").hidden = !this.many;
    get("choices").classList.toggle("short", job.classes.every(name => name.length <= 8));
  }

  show(values) {
    this.chosen = new Set(values);
    this.refresh();
  }

  refresh() {
    for (const button of get("choices").querySelectorAll("button")) {
      button.setAttribute("aria-pressed", this.chosen.has(Number(button.value)));
    }
    get("record-text").textContent = this.chosen.size ? `Record ${this.chosen.size}` : "None of these";
  }

  button(position, ...content) {
    return element("button", {value: position, onclick: () => this.pick(position)}, ...content, job.classes[position]);
  }

  pick(position) {
    if (!this.many) return this.record([position]);
    if (!this.chosen.delete(position)) this.chosen.add(position);
    this.refresh();
  }

  confirm() {
    // A second Enter would say that the next image has no class, before anybody has seen it.
    if (this.many && (this.chosen.size || hasBeenSeen(TO_SEE_NOTHING))) this.record([...this.chosen]);
  }
}

/** A class of one character has that key. No other class gets a key that a name could be taken for. */
function keysFor(classes) {
  const names = classes.map(name => name.toLowerCase());
  const isOwnKey = name => /^\S$/.test(name) && names.indexOf(name) === names.lastIndexOf(name);
  const digits = names.some(name => /\d/.test(name)) ? "" : "1234567890";
  const spare = [...digits, ...SPARE_LETTERS].filter(key => !names.includes(key));
  const initials = names.map(name => name[0]);
  if (!digits) spare.sort((a, b) => initials.includes(a) - initials.includes(b));
  return names.map(name => (isOwnKey(name) ? name : spare.shift()));
}

class KeyForm extends ClassForm {
  typed = false;
  keys = keysFor(job.classes);

  constructor(record) {
    super(record);
    get("choices").append(...this.keys.map((key, position) => this.button(position, element("kbd", {}, key))));
  }

  key(event) {
    const position = this.keys.indexOf(event.key.toLowerCase());
    if (position < 0) return false;
    document.activeElement.blur(); // or a button would take the Enter that is meant for these classes
    this.pick(position);
    return true;
  }
}

/** Lower is better, and -1 is no match. A name such as "tiger, Panthera tigris" lists synonyms. */
function rank(name, typed) {
  const folded = fold(name);
  const query = fold(typed) || typed;
  return [
    name === typed,
    folded === query,
    folded.split(/ ?[,;] ?/).includes(query),
    folded.startsWith(query),
    folded.includes(` ${query}`),
    name.includes(typed) || query.split(" ").every(word => folded.includes(word)),
  ].indexOf(true);
}

class SearchForm extends ClassForm {
  input = get("search");
  used = new Set();
  best = 0;

  /** With `eager`, a name is picked as soon as it is typed, unless it begins another. */
  constructor(record, eager) {
    super(record);
    this.input.hidden = false;
    this.input.placeholder = eager ? "Type the class" : `Search ${job.classes.length.toLocaleString("en")} classes`;
    this.input.oninput = () => {
      const begun = job.classes.filter(name => name.startsWith(this.input.value));
      if (eager && begun.length === 1 && begun[0] === this.input.value) this.pick(job.classes.indexOf(begun[0]));
      else this.list();
    };
    get("choices").addEventListener("focusin", event => this.highlight(this.buttons.indexOf(event.target)));
    this.eager = eager;
  }

  get typed() {
    return this.input.value !== "";
  }

  get buttons() {
    return [...get("choices").querySelectorAll("button")];
  }

  show(values) {
    super.show(values);
    this.restart();
  }

  restart() {
    this.input.value = "";
    this.list();
    offerTyping(this.input);
  }

  matches() {
    const typed = this.input.value.trim();
    const all = [...job.classes.keys()];
    if (!typed) return this.eager ? all : [...new Set([...this.chosen, ...this.used, ...all])];
    const ranks = job.classes.map(name => rank(name, typed));
    const byMerit = (a, b) => ranks[a] - ranks[b] || job.classes[a].length - job.classes[b].length;
    return all.filter(position => ranks[position] >= 0).sort(byMerit);
  }

  list() {
    const matches = this.matches();
    const notes = [];
    if (!matches.length) notes.push("No class has that name.");
    if (matches.length > MOST_LISTED) notes.push(`Type to find the other ${matches.length - MOST_LISTED}.`);
    get("choices").replaceChildren(
      ...matches.slice(0, MOST_LISTED).map(position => this.button(position)),
      ...notes.map(note => element("p", {className: "quiet"}, note)),
    );
    get("choices").scrollTop = 0;
    this.highlight(this.input.value.trim() ? 0 : -1);
    this.refresh();
  }

  highlight(index) {
    this.best = index;
    this.buttons.forEach((button, other) => button.classList.toggle("best", other === index));
    this.buttons[index]?.scrollIntoView({block: "nearest"});
  }

  pick(position) {
    this.used.add(position);
    super.pick(position);
    if (this.many) this.restart();
  }

  confirm() {
    if (this.typed) say("Choose a class from the list, or empty the search.", true);
    else super.confirm();
  }

  key(event) {
    const step = {ArrowDown: 1, ArrowUp: -1}[event.key];
    if (step) {
      this.input.focus();
      this.highlight(Math.min(Math.max(this.best + step, 0), this.buttons.length - 1));
    } else if (event.key === "Enter" && this.buttons[this.best]) {
      this.pick(Number(this.buttons[this.best].value));
    } else if (event.key === "Escape") {
      this.restart();
    } else {
      if (event.key.length === 1) this.input.focus();
      return false;
    }
    return true;
  }
}

/** A field for each output. Only the user knows how many numbers a task of their own takes, so it has one for all. */
class NumberForm {
  constructor(record) {
    this.record = record;
    const names = job.sized ? job.classes : ["Numbers, with ; between"];
    this.inputs = names.map(() => element("input", {autocomplete: "off", placeholder: "A number"}));
    const title = name => (/^\d+$/.test(name) ? `Output ${name}` : name);
    get("choices").append(...names.map((name, index) => element("label", {}, title(name), this.inputs[index])));
    get("record").hidden = false;
  }

  get typed() {
    return this.inputs.some(input => input.value !== "");
  }

  show(values) {
    const texts = job.sized ? values : [values.join("; ")];
    this.inputs.forEach((input, index) => (input.value = texts[index] ?? ""));
    offerTyping(this.inputs[0]);
    if (document.activeElement === this.inputs[0]) this.inputs[0].select();
  }

  key(event) {
    if (event.key.length === 1 && !this.inputs.includes(document.activeElement)) this.inputs[0].focus();
    if (event.key === "Escape") this.show([]);
    return event.key === "Escape";
  }

  confirm() {
    const values = [];
    for (const input of this.inputs) {
      if (!input.value && input !== document.activeElement) return input.focus();
      try {
        values.push(...(job.sized ? [input.value] : input.value.split(";")).map(parseNumber));
      } catch (error) {
        input.focus();
        return say(error.message, true);
      }
    }
    this.record(values);
  }
}

function formFor(record) {
  if (job.form === "boxes") return new BoxForm(record);
  if (job.form === "numbers") return new NumberForm(record);
  if (job.classes.length > MOST_KEYS) return new SearchForm(record, false);
  // With a key for each digit, typing 10 would label two images.
  if (job.classes.some(name => /^\d\d+$/.test(name))) return new SearchForm(record, true);
  return new KeyForm(record);
}
