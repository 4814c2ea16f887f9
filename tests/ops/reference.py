"""Each operator in plain torch, row by row."""

import torch

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15


def split(values, offsets):
    return values.split(offsets.diff().tolist()) if len(offsets) > 1 else ()


def csr_softmax(values, offsets):
    rows = []
    for row in split(values, offsets):
        masked = (row == -torch.inf).all(0)
        rows.append(row.masked_fill(masked, 0).softmax(0) * ~masked)
    return torch.cat([values[:0], *rows])


def csr_attention(q, k, v, columns, offsets, scale):
    rows = torch.repeat_interleave(offsets.diff().long())
    weights = csr_softmax((q[rows] * k[columns]).sum(-1) * scale, offsets)
    return q.new_zeros(len(q), *v.shape[1:]).index_add(0, rows, weights[..., None] * v[columns])


def pool(values, offsets, mode, weights=None, pad_value=0):
    weights = values.new_ones(len(values)) if weights is None else weights
    rows = [values[:0]]
    for row, w in zip(split(values, offsets), split(weights, offsets), strict=True):
        total = (row.movedim(0, -1) * w).sum(-1)
        if len(row) == 0:
            pooled = total + pad_value
        elif mode == "max":
            pooled = row.gather(0, row.argmax(0, keepdim=True))[0]
        else:
            sums = {"sum": total, "mean": total / w.sum(), "sqrtn": total / w.norm()}
            pooled = {"first": row[0], "last": row[-1], **sums}[mode]
        rows.append(pooled[None])
    return torch.cat(rows)


def sparse_apply_ftrl(
    var, accum, linear, grad, indices, *, lr, l1=0, l2=0, lr_power=-0.5, l2_shrinkage=0, beta=0
):
    var, accum, linear = var.clone(), accum.clone(), linear.clone()
    for row in indices.unique():
        g, w, n, q = grad[indices == row].sum(0), var[row], accum[row], -lr_power
        z = linear[row] + g + 2 * l2_shrinkage * w - ((n + g * g) ** q - n**q) * w / lr
        stepped = (z.sign() * l1 - z) / (((n + g * g) ** q + beta) / lr + 2 * l2)
        var[row], accum[row], linear[row] = torch.where(z.abs() <= l1, 0, stepped), n + g * g, z
    return var, accum, linear


def mix(x):
    x &= MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def slot_and_sign(key, output, number, size, seed=0, block=1):
    """The hash as docs/operators.md states it."""
    state = 0
    for value in (seed, number, key):
        state = mix((state + GOLDEN) ^ value)
    first = mix(state + (output // block + 1) * GOLDEN) * size >> 64
    negated = mix(state - (output // 64 + 1) * GOLDEN) >> output % 64 & 1
    return (first + output % block) % size, 1 - 2 * negated


def hashed_matrix(keys, weight, alpha, num_outputs, seed=0, block=1):
    alpha = weight.new_ones(1) if alpha is None else alpha
    hashes = [
        slot_and_sign(key, output, number, len(weight), seed, block)
        for key in keys
        for output in range(num_outputs)
        for number in range(len(alpha))
    ]
    hashes = torch.tensor(hashes, dtype=torch.int64, device=weight.device)
    slots, signs = hashes.reshape(len(keys), num_outputs, len(alpha), 2).unbind(-1)
    return (weight[slots] * signs * alpha).sum(-1)


def fun_hash(values, keys, segments, weight, alpha, num_outputs, num_segments, seed=0, block=1):
    matrix = hashed_matrix(keys.tolist(), weight, alpha, num_outputs, seed, block)
    out = weight.new_zeros(num_segments, num_outputs)
    return out.index_add(0, segments, values[:, None] * matrix)
