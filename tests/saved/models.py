import torch

import manyhot as mh

_DEEP = "--epochs", 2, "--dim", 2
MODELS = {
    "linear": ("--entry", "count_filter_entry:2", "--l1", 0.01),
    "linear-export": (),
    "din": ("--model", "din", *_DEEP),
    "hashed-dcn-export": ("--model", "dcn", "--hashed-weights", 256, *_DEEP),
}
IDS = [-(2**63), 2**62 + 1, *range(20)]


def outputs(model, ids):
    return [model["table"](torch.tensor(ids)), model["hashed"](mh.Ragged.from_lists([ids]))]


def layers():
    table = mh.nn.DynamicEmbedding(2, entry=mh.ProbabilityEntry(0.5))
    hashed = mh.nn.FunHashLinear(4, 32, num_hashes=2, block=2)
    model = torch.nn.ModuleDict({"table": table, "hashed": hashed})
    return model, mh.optim.Adam(model.parameters())
