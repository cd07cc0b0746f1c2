"""The parts of `suite.py`.

`cases` says what is measured, and `pytorch`, `ort`, `ov` and `zen` how the peers would do it.
`ceilings` and `peak` say what the cores could do at best. `contest` measures a case, `model` a
pretrained model, and `targets` judges the figures.
"""

import sys

# OpenVINO imports its model converter if it can, and that reports usage over the network.
sys.modules["openvino.tools.ovc"] = None
