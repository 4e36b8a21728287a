"""Regional compilation: identical layers share one compiled graph, so torch.compile takes only seconds."""

from collections.abc import Iterator

import torch
from torch import nn

from reggaze.config.schema import CompileMode
from reggaze.models.backbone import Backbone
from reggaze.models.private_apis import INDUCTOR_OPTIONS, configure_dynamo, is_transformer_layer

MIN_AUTO_COMPILE_PARAMETERS = 1e9


def list_repeated_layers(backbone: Backbone) -> Iterator[nn.Module]:
    """Iterate over the layers of the vision tower and of the language model, except the latter's last.

    `run_layers` gives that layer temporary hooks, which neither compilation nor recomputation would see.
    """
    last_layer = backbone.language_model.layers[-1]
    modules = backbone.network.modules()
    return (module for module in modules if is_transformer_layer(module) and module is not last_layer)


def compile_layers(backbone: Backbone, mode: CompileMode) -> None:
    """Compile each transformer layer in place. The `auto` mode compiles only large models on a GPU."""
    parameter_count = sum(parameter.numel() for parameter in backbone.network.parameters())
    is_large_gpu_model = backbone.device.type == "cuda" and parameter_count >= MIN_AUTO_COMPILE_PARAMETERS
    if mode == "never" or (mode == "auto" and not is_large_gpu_model):
        return
    configure_dynamo()
    for layer in list_repeated_layers(backbone):
        layer.forward = torch.compile(layer.forward, dynamic=True, options=dict(INDUCTOR_OPTIONS))
    backbone.is_compiled = True
