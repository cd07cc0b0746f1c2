"""One HTML file from the assets and the data.

The data is gzipped JSON in base64, so no name in a trace can be read as markup. The page's content
security policy allows its own scripts and styles, by their hashes, and no request of any kind,
except that a page which follows a run may ask its own server.
"""

import base64
import gzip
import hashlib
import html
import json
from collections.abc import Iterable
from importlib import resources
from string import Template
from typing import Any

from startile.page.heading import Heading

_SUMMARY_SCRIPTS = ("dom", "units", "theme", "summary", "live")
_PANEL_SCRIPTS = (
    "run", "search", "legend", "painter", "timeline", "explanation", "counters",
    "predictions", "tiles",
)  # fmt: skip


def page(heading: Heading, run: dict[str, Any] | None = None, chunks: Iterable[Any] = ()) -> str:
    """The HTML document. Without `run`, it has only the summary."""
    own = [*_SUMMARY_SCRIPTS, *(_PANEL_SCRIPTS if run else ()), "main"]
    scripts = ["\n".join(_asset(f"{name}.js") for name in own)]
    style, data = _asset("page.css"), [_packed("summary-data", heading._asdict())]
    if run:
        licence = f"/* uPlot\n{_asset('uPlot.LICENSE')}*/\n"
        scripts.insert(0, f"{licence}{_asset('uPlot.iife.min.js')}globalThis.uPlot = uPlot;")
        style = _asset("uPlot.min.css") + style
        data += [_packed("run-data", run)]
        data += [_packed(f"chunk-{n}", chunk) for n, chunk in enumerate(chunks)]
    policy = (
        f"default-src 'none'; script-src {' '.join(map(_hash, scripts))}; "
        f"style-src {_hash(style)}; img-src data:; base-uri 'none'; form-action 'none'"
    )
    policy += "; connect-src 'self'" * (heading.version is not None)
    return Template(_asset("page.html")).substitute(
        policy=policy,
        style=style,
        cause=_escaped(heading.cause),
        data="\n".join(data),
        scripts="\n".join(f'<script type="module">{script}</script>' for script in scripts),
    )


def _asset(name: str) -> str:
    """The text of a script or style sheet, escaped to ASCII so that any encoding can save the page.
    Only scripts have other characters, within strings, where Python's escapes are also
    JavaScript's."""
    text = (resources.files(__package__) / "assets" / name).read_text("utf-8")
    return text.encode("ascii", "backslashreplace").decode()


def _escaped(text: str) -> str:
    return html.escape(text).encode("ascii", "xmlcharrefreplace").decode()


def _packed(id: str, value: Any) -> str:
    # Not msgspec, which refuses the lone surrogates that a name may hold.
    text = json.dumps(value, separators=(",", ":"), check_circular=False)
    packed = base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()
    return f'<script type="application/octet-stream" id="{id}">{packed}</script>'


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
