// Element builders. A string child becomes a text node, so users' data is never parsed as HTML.

function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}

export function createElement(tag, attributes = {}, ...children) {
  return fillElement(document.createElement(tag), attributes, children);
}

export function createShape(tag, attributes = {}, ...children) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return fillElement(shape, attributes, children);
}

export const createEmptyState = (text) => createElement("p", { class: "empty" }, text);
export const createNote = (text) => createElement("p", { class: "note" }, text);

export function createErrorState(error) {
  return createElement("p", { class: "error", role: "alert" }, error.message);
}

export function createSection(title, ...children) {
  return createElement("section", { "aria-label": title }, createElement("h2", {}, title), children);
}

export function createField(label, control, className = "") {
  return createElement("label", { class: className }, label, control);
}

export function createForm(buttonText, onSubmit, ...fields) {
  const submit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  return createElement("form", { submit }, fields, createElement("button", {}, buttonText));
}

const MAX_CELL_LENGTH = 2000;

export function createRow(cells, attributes = {}) {
  const createCell = (cell) => {
    if (cell instanceof Node) return createElement("td", {}, cell);
    const text = String(cell ?? "").slice(0, MAX_CELL_LENGTH);
    return createElement("td", { title: text }, text);
  };
  return createElement("tr", attributes, cells.map(createCell));
}

export function createTable(headings, rows) {
  const head = createElement("tr", {}, headings.map((text) => createElement("th", {}, text)));
  const table = createElement("table", {}, createElement("thead", {}, head));
  table.append(createElement("tbody", {}, rows));
  return createElement("div", { class: "table", tabindex: 0 }, table);
}

const latestRenders = new WeakMap();

/** Fills `container` with the result of `render`, or with its error. A later call supersedes it. */
export async function renderInto(container, render) {
  latestRenders.set(container, render);
  if (!container.hasChildNodes()) container.append(createEmptyState("Loading…"));
  const content = await render().catch((error) => {
    if (error.code === "unauthenticated") dispatchEvent(new Event("unauthenticated"));
    return createErrorState(error);
  });
  if (latestRenders.get(container) === render) container.replaceChildren(...[content].flat());
}

const REFRESH_MILLISECONDS = 5000;

/** Renders into `container` now, and again periodically for as long as it is in the page. */
export async function renderPeriodically(container, render) {
  do {
    if (!document.hidden) await renderInto(container, () => render());
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
  } while (container.isConnected);
}
