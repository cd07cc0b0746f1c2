// Following a trace that grows, under `startile trace watch`. The page loads again when the file
// has changed, unless the reader is looking into something. Then a button offers that.

const POLL_MILLISECONDS = 1000;

async function follow(version, isInUse) {
  const button = $("live");
  Object.assign(button, { hidden: false, onclick: () => location.reload() });
  for (;;) {
    await new Promise((done) => setTimeout(done, POLL_MILLISECONDS));
    const answer = await fetch("version").catch(() => null);
    if (!answer?.ok) return Object.assign(button, { textContent: "Stopped", disabled: true });
    if ((await answer.text()) === version) continue;
    if (!isInUse()) return location.reload();
    Object.assign(button, { textContent: "Show newer tasks", disabled: false });
  }
}
