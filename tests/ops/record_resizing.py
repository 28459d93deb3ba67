"""Write resizing.json with PyTorch: `python record_resizing.py`."""

import json
from pathlib import Path

LINE, IMAGE, VOLUME = (1, 2, 7), (1, 1, 3, 5), (1, 1, 2, 3, 2)
SIZES = [{"size": (5, 3)}, {"size": (1, 7)}, {"scale_factor": 2.0}, {"scale_factor": (1.5, 0.7)}]
CASES = [
    *((IMAGE, size | {"mode": m}) for size in SIZES for m in ("nearest", "nearest-exact", "area")),
    *(
        (IMAGE, size | {"mode": mode, "align_corners": corners})
        for size in SIZES
        for mode in ("bilinear", "bicubic")
        for corners in (False, True)
    ),
    (LINE, {"size": 3, "mode": "linear"}),
    (LINE, {"scale_factor": 1.6, "mode": "linear", "recompute_scale_factor": True}),
    (VOLUME, {"size": (3, 2, 4), "mode": "trilinear"}),
]

if __name__ == "__main__":
    import torch

    torch.manual_seed(0)
    rows = []
    for shape, arguments in CASES:
        x = torch.randint(-9, 10, shape).double().requires_grad_()
        y = torch.nn.functional.interpolate(x, **arguments)
        (y * y).sum().backward()
        found = {"x": x, "y": y, "gradient": x.grad}
        arrays = {name: each.round(decimals=8).tolist() for name, each in found.items()}
        rows.append(json.dumps({"arguments": arguments} | arrays))
    Path(__file__).with_name("resizing.json").write_text("[\n" + ",\n".join(rows) + "\n]\n")
