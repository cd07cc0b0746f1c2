// Opens the page. It is `aria-busy` until every panel has been drawn.

const theme = new Theme();
const { version, ...heading } = await unpack("summary-data");
let isInUse = () => false;
showSummary(heading);

if ($("run-data")) {
  const { timeline, counters, calls } = await unpack("run-data");
  const run = new Run(timeline, calls);
  const [view, matches] = [new View(run), new Matches(run)];
  const [selection, legend] = [new Selection(run, view), new Legend(run, matches)];
  const shared = { run, view, selection, matches, legend, theme };
  $("panels").hidden = false;
  $("tiles").hidden = !calls.length;
  new Timeline(shared);
  new Search(shared);
  new Explanation(shared);
  showCounters(counters, shared);
  new Predictions(shared);
  if (calls.length) new TileGrid(calls, shared);
  isInUse = () => selection.item !== null || $("find").value || view.span < view.most - view.least;
}
$("report").setAttribute("aria-busy", false);
if (version) follow(version, isInUse);
