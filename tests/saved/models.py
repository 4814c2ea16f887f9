"""What the folders of saved models hold, for the script that writes them and for their tests."""

import csv

import torch

import manyhot as mh

COLUMNS = "--multi", "seen:|", "--role", "words:weighted", "--cross", "site:user"
CLICK = "--label", "click", *COLUMNS
PRICE = "--label", "price", "--loss", "squared", *COLUMNS
_DEEP = "--epochs", 2, "--dim", 2
MODELS = {
    "linear": (*CLICK, "--entry", "count_filter_entry:2", "--l1", 0.01),
    "linear-export": CLICK,
    "din": (*CLICK, "--model", "din", *_DEEP),
    "hashed-dcn-export": (*CLICK, "--model", "dcn", "--hashed-weights", 256, *_DEEP),
    "linear-squared": (*PRICE, "--forget-after", 100),
    "fm-squared": (*PRICE, "--model", "fm", *_DEEP),
}
# Each run is stopped after its second checkpoint.
UNFINISHED = {
    "one-pass": ("--label", "click", "--checkpoint-every", 100),
    "validated": ("--label", "click", "--epochs", 3, "--checkpoint-every", 300),
    "squared": ("--label", "price", "--loss", "squared", "--checkpoint-every", 100),
    "fm": ("--label", "click", "--model", "fm", "--epochs", 3, "--checkpoint-every", 300),
}
IDS = [-(2**63), 2**62 + 1, *range(20)]
NETWORK_IDS = [[1, 2, 3], [1, 3, 2], [4, 2, 2]]


def outputs(model, ids):
    return [model["table"](torch.tensor(ids)), model["hashed"](mh.Ragged.from_lists([ids]))]


def layers():
    table = mh.nn.DynamicEmbedding(2, entry=mh.ProbabilityEntry(0.5))
    hashed = mh.nn.FunHashLinear(4, 32, num_hashes=2, block=2)
    model = torch.nn.ModuleDict({"table": table, "hashed": hashed})
    return model, mh.optim.Adam(model.parameters())


def step(model, optimizer, ids):
    optimizer.zero_grad()
    sum(out.square().sum() for out in outputs(model, ids)).backward()
    optimizer.step()


def requests(log):
    with log.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))
