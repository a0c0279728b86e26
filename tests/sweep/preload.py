"""Imported once, by the process from which every builder and server is forked.

Importing these takes longer than serving a small model does. Nothing here may start a thread.
"""

import atexit
import gc
from importlib import import_module

for name in """
    pixrelay_predictor pixrelay.cli pixrelay.fronts.http.app pixrelay_predictor.registry
    pixrelay_predictor.openvino.convert
    pixrelay_predictor.formats.hub.transformers_models pixrelay_predictor.formats.hub.timm_models
    openvino.frontend.pytorch.fx_decoder openvino.frontend.pytorch.ts_decoder torch._dynamo
    torch.export._trace transformers.modeling_utils transformers.pipelines tests.sweep.references
""".split():  # noqa: SIM905
    import_module(name)
gc.freeze()  # or each child's collector would walk, and so copy, all of it
atexit.register(gc.unfreeze)  # or some libraries report leaks
