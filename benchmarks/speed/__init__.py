"""The parts of `suite.py`.

`cases` says what is measured, `pytorch` and `ort` how the peers would do it, and `ceilings` what
the cores could do at best. `contest` measures a case, `model` a pretrained model, and `targets`
judges the figures.
"""
