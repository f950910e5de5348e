"use strict";

// Only one page of rows is ever in the document, so its size does not depend on the run's.
const ROWS_A_PAGE = 100;
const MOST_WIDE_COLUMNS = 6;
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const lowerTexts = data.texts.map((text) => text.toLowerCase());
const narrow = data.targets.length > MOST_WIDE_COLUMNS;
const rows = data.rows.map(([name, cells]) => ({
  name,
  lowerName: name.toLowerCase(),
  results: cells.map(toResult),
}));
const body = $("matrix").tBodies[0];
let matches = () => true;
let shown = rows;
let first = 0;

function toResult([column, known, cause, verdictAt, blameAt, messageAt, repeatAt, operatorsAt]) {
  const verdict = data.texts[verdictAt];
  const failed = verdict !== "pass" && verdict !== "skipped";
  const blame = data.texts[blameAt];
  return { column, cause, verdict, blame, messageAt, repeatAt, operatorsAt, failed, isNew: failed && !known };
}

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function inWords(result) {
  const standing = result.failed ? (result.isNew ? "new " : "known ") : "";
  const blame = result.blame ? ` (blame: ${result.blame})` : "";
  return `${standing}${result.verdict}${blame} on ${data.targets[result.column]}`;
}

function hasWord(row, result, word) {
  const [, key, value] = word.match(/^(uses|cause):(.+)$/) ?? [];
  if (key === "uses") return lowerTexts[result.operatorsAt].split(" ").includes(value);
  if (key === "cause") return String(result.cause) === value;
  return row.lowerName.includes(word) || lowerTexts[result.messageAt].includes(word);
}

function filter() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const [verdict, blame] = [$("verdict").value, $("blame").value];
  const hasVerdict = { "": () => true, failed: (r) => r.failed, new: (r) => r.isNew }[verdict]
    ?? ((r) => r.verdict === verdict);
  matches = (row, result) =>
    hasVerdict(result)
    && (!blame || result.blame === blame)
    && words.every((word) => hasWord(row, result, word));
  shown = rows.filter((row) => row.results.some((result) => matches(row, result)));
  turnTo(0);
}

function turnTo(start) {
  first = start;
  const last = Math.min(first + ROWS_A_PAGE, shown.length);
  body.replaceChildren(...shown.slice(first, last).map(tableRow));
  body.querySelector("button")?.setAttribute("tabindex", "0");
  const [from, to, total] = [first + 1, last, shown.length].map((n) => n.toLocaleString("en"));
  $("status").textContent = shown.length ? `${from} to ${to} of ${total} cases` : "No case matches";
  // Not `disabled`, which would take the focus away from a button that has just been pressed.
  $("previous").setAttribute("aria-disabled", first === 0);
  $("next").setAttribute("aria-disabled", last === shown.length);
  $("matrix").parentElement.scrollTop = 0;
}

function tableRow(row) {
  const cells = data.targets.map(() => element("td", ""));
  for (const result of row.results) {
    const text = data.signs[result.verdict] + (narrow ? "" : ` ${result.verdict}`);
    const button = element("button", text + (result.isNew ? "!" : ""), {
      className: result.verdict,
      title: inWords(result),
      ariaLabel: inWords(result),
      tabIndex: -1,
      onclick: () => showDetails(row, result),
    });
    button.classList.toggle("new", result.isNew);
    button.classList.toggle("unmatched", !matches(row, result));
    cells[result.column].append(button);
  }
  const line = element("tr", "");
  line.append(element("th", row.name, { scope: "row" }), ...cells);
  return line;
}

function showDetails(row, result) {
  const [message, repeat] = [data.texts[result.messageAt], data.texts[result.repeatAt]];
  $("details-case").textContent = row.name;
  $("details-verdict").textContent = inWords(result);
  Object.assign($("details-message"), { textContent: message, hidden: !message });
  $("details-operators").textContent = data.texts[result.operatorsAt].replaceAll(" ", ", ");
  $("details-repeat").textContent = repeat;
  $("details-repeating").hidden = !repeat;
  $("details").showModal();
}

function moveFocus(event) {
  if (!Object.hasOwn(STEPS, event.key)) return;
  event.preventDefault();
  const [down, right] = STEPS[event.key];
  let cell = event.target.closest("td");
  do {
    cell = body.rows[cell.parentElement.sectionRowIndex + down]?.cells[cell.cellIndex + right];
  } while (cell && !cell.querySelector("button"));
  cell?.querySelector("button").focus();
}

// The table is one stop for Tab: the result that had the focus last.
body.addEventListener("focusin", (event) => {
  body.querySelector("[tabindex='0']").tabIndex = -1;
  event.target.tabIndex = 0;
});
body.addEventListener("keydown", moveFocus);
$("filters").addEventListener("input", filter);
$("filters").addEventListener("submit", (event) => event.preventDefault());
$("previous").onclick = () => first > 0 && turnTo(first - ROWS_A_PAGE);
$("next").onclick = () => first + ROWS_A_PAGE < shown.length && turnTo(first + ROWS_A_PAGE);
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== $("search") && !$("details").open) {
    event.preventDefault();
    $("search").focus();
  }
});
for (const button of document.querySelectorAll("[data-search]")) {
  button.onclick = () => {
    [$("search").value, $("verdict").value, $("blame").value] = [button.dataset.search, "", ""];
    filter();
    $("results").scrollIntoView();
    body.querySelector("button:not(.unmatched)").focus({ preventScroll: true });
  };
}

$("matrix").classList.toggle("narrow", narrow);
$("matrix").tHead.insertRow().append(
  ...["case", ...data.targets].map((title) => element("th", title, { scope: "col" })),
);
filter();
