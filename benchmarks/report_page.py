"""How a large trace's report page fares: the time to make it, its size, the time to open it in
headless Chromium without a GPU, and the time between frames while it is panned.

With --screenshot, it makes the picture in the documentation instead.
"""

import argparse
import io
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import Page, sync_playwright

import startile
from startile.page import render

WIDTH, HEIGHT = 1400, 1000
FRAMES = 120
TILE = 256
MACHINE = """
[[device]]
kind = "cpu"
workers = {workers}
flops_per_second = 100e9
bytes_per_second = 20e9
watts = 12

[[device]]
name = "gpu"
kind = "cuda"
flops_per_second = 400e9
bytes_per_second = 300e9
memory_bytes = "4GiB"
link = {{ latency_seconds = 10e-6, bytes_per_second = 8e9 }}
watts = 70
"""

PAN = """async (frames) => {
    const lanes = document.getElementById("lanes"), times = [];
    for (let frame = 0; frame <= frames; frame++) {
        const deltaX = frame < frames / 2 ? 6 : -6;
        lanes.querySelector("canvas").dispatchEvent(new WheelEvent("wheel", { deltaX }));
        await new Promise(requestAnimationFrame);
        times.push(performance.now());
    }
    return times;
}"""


def causal_run(folder: Path, workers: int, length: int, tasks: int) -> startile.Trace:
    """Layers of attention until there are that many tasks, on a modelled CPU and a small GPU."""
    machine = folder / "machine.toml"
    machine.write_text(MACHINE.format(workers=workers))
    settings = {"clock": "virtual", "compute": False, "home": False, "trace_limit": 10**7}
    with startile.Runtime(machine=machine, **settings) as rt:
        q, k, v = (rt.register(np.zeros((length, 128), np.float32)) for _ in range(3))
        layers = itertools.count()
        while rt.trace.tasks_run < tasks:
            with rt.label(f"layer {next(layers)}"):
                q = startile.attention(q, k, v, causal=True, tile=(TILE, TILE), fuse=False)
            rt.wait()
    return rt.trace


@contextmanager
def browser_page() -> Iterator[Page]:
    if (chromium := shutil.which("chromium")) is None:
        raise SystemExit("This needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})


def open_report(page: Page, path: Path) -> float:
    """The seconds until every panel is on the screen."""
    page.goto("about:blank")
    start = time.perf_counter()
    page.goto(path.as_uri())
    page.wait_for_selector("main[aria-busy=false]")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    return time.perf_counter() - start


def explain(page: Page, task: int) -> float:
    page.get_by_label("Find tasks").fill(str(task))
    start = time.perf_counter()
    page.keyboard.press("Enter")
    page.get_by_role("heading", name=f"Task {task}:").wait_for()
    return time.perf_counter() - start


def frame_times(page: Page, zooms: int) -> str:
    page.locator("#lanes").focus()
    for key in ["Escape", "0", *"w" * zooms]:
        page.keyboard.press(key)
    median, slow = np.percentile(np.diff(page.evaluate(PAN, FRAMES)), [50, 95])
    return f"{median:.0f}, {slow:.0f}"


def measure(folder: Path, tasks: int) -> None:
    print(f"Measured on {os.cpu_count()} cores. Frames are in ms: the median, then 95% of them.\n")
    print(
        "| Tasks | Workers | Render, s | MB | Open, s | Explain, ms "
        "| Frames, most of the run | Frames, 1% of it |"
    )
    print("|---" * 8 + "|")
    path = folder / "report.html"
    for workers in (7, 63):
        trace = causal_run(folder, workers, 32 * TILE, tasks)
        start = time.perf_counter()
        path.write_text(render(trace))
        rendering = time.perf_counter() - start
        with browser_page() as page:
            opening = np.median([open_report(page, path) for _ in range(3)])
            explaining = explain(page, trace.tasks[tasks // 2].id)
            print(
                f"| {len(trace.tasks):,} | {workers + 1} | {rendering:.1f} "
                f"| {path.stat().st_size / 1e6:.1f} | {opening:.2f} | {explaining * 1e3:.0f} "
                f"| {frame_times(page, zooms=1)} | {frame_times(page, zooms=10)} |",
                flush=True,
            )


def screenshot(folder: Path, picture: Path) -> None:
    trace = causal_run(folder, workers=4, length=10 * TILE, tasks=1)
    path = folder / "report.html"
    path.write_text(render(trace))
    with browser_page() as page:
        open_report(page, path)
        kinds = {task.id: task.kind for task in trace.tasks}
        moved = (t.id for t in trace.tasks if any(kinds[id] != t.kind for id in t.dependencies))
        explain(page, next(moved))
        page.keyboard.press("0")
        page.locator("h1").click()
        last = page.locator("#predictions").bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"] + 6}
        image = Image.open(io.BytesIO(page.screenshot(full_page=True, clip=clip))).convert("RGB")
    image.quantize(dither=Image.Dither.NONE).save(picture, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000, help="default: %(default)s")
    parser.add_argument("--screenshot", type=Path, metavar="PNG", help="docs/images/report.png")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.screenshot:
            screenshot(Path(folder), arguments.screenshot)
        else:
            measure(Path(folder), arguments.tasks)


if __name__ == "__main__":
    main()
