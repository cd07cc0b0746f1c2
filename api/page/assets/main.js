// Opens the page. It is `aria-busy` until every panel has been drawn.

const theme = new Theme();
showSummary(await unpack("summary-data"));

if ($("run-data")) {
  const { timeline, counters, calls } = await unpack("run-data");
  const run = new Run(timeline);
  const [view, selection, legend] = [new View(run), new Selection(run), new Legend(run, theme)];
  const shared = { run, view, selection, legend, theme };
  $("panels").hidden = false;
  $("tiles").hidden = !calls.length;
  new Timeline(shared);
  new Explanation(shared);
  showCounters(counters, shared);
  new Predictions(shared);
  if (calls.length) new TileGrid(calls, shared);
}
$("report").setAttribute("aria-busy", false);
