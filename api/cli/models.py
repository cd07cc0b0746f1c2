"""`startile models`."""

from startile.cli.output import JsonFlag, duration, print_json, print_table, printable
from startile.runtime.models import Store
from startile.runtime.settings import default_home


def models(as_json: JsonFlag = False) -> None:
    """List the stored cost models: what each footprint was measured to take."""
    store = Store(default_home())
    stored = sorted(store.read(), key=lambda model: (model.key, model.value))
    if as_json:
        print_json(
            [
                model.key._asdict()
                | {"footprint": model.footprint, "description": model.description}
                | {"runs": model.runs, "measured": model.value}
                for model in stored
            ]
        )
    elif not stored:
        print(f"No cost models in {printable(str(store.path))} yet. Try: startile demo")
    else:
        print_table(
            ("codelet", "implementation", "version", "device", "runs", "measured", "footprint"),
            [
                (
                    *m.key[:2],
                    m.key.version[:6],
                    m.key.device,
                    m.runs,
                    duration(m.value),
                    m.description,
                )
                for m in stored
            ],
        )
