"""Writes random mask programs as Python source."""

# Each of these is a boolean tensor that broadcasts to [B, H, L, S]. `i` is a column of query indices,
# `j` a row of key indices; {a} and {b} are small integers, {n} and {m} small positive ones.
ATOMS = [
    "j <= i + {a}",
    "j <= i",
    "i + 1 > j",
    "j <= i + (S - L)",
    "(j > i - {n} * 5) & (j <= i)",
    "(i - j).abs() <= {n} * 3",
    "torch.abs(i + {a} - j) < {n}",
    "2 * j < 3 * i + {a}",
    "j < {n} * 4",
    "i >= {n}",
    "i // {n} == j // {n}",
    "i // ({n} * 4) >= j // ({m} * 4)",
    "(i - j) % {n} == 0",
    "(i + j + {a}) % {n} != 1",
    "(i - j) // {n} == {a}",
    "(i * j) % 7 < 4",
    "torch.div(i - j, {n}, rounding_mode='trunc') == 0",
    "torch.fmod(i - j, {n}) > 0",
    "(i ^ j) & 2 == 0",
    "(~i + j) > {a}",
    "(i.clamp({n}, 20) - j).abs() <= {m}",
    "torch.maximum(i, j) - torch.minimum(i, j) > {n}",
    "torch.where(i > {n}, i, j + 2) >= j",
    "(i.to(torch.uint8) - j.to(torch.uint8)) < 100",
    "(i.float() - j.float()) * 0.5 > {a}",
    "i * 6364136223846793005 + j * 2862933555777941757 > 0",
    "j <= i + offset",
    "j < pad.sum(-1).view(B, 1, 1, 1)",
    "pad[:, None, None, :].bool()",
    "pad.view(B, 1, 1, S) != 0",
    "pad.bool()[torch.arange(B)[:, None, None, None], j[None, None, None, :]]",
    "pad.flip(-1).bool().unsqueeze(1).unsqueeze(1).expand(B, 1, L, S)",
    "pad.bool().repeat_interleave(H, dim=0).view(B, H, 1, S)",
    "pad.bool().repeat(H, 1).view(B, H, 1, S)",
    "pad.gather(1, order.expand(B, S)).bool()[:, None, None]",
    "pad[:, order - S].bool()[:, None, None]",
    "torch.cat([pad[:, : S // 2].bool(), torch.ones(B, S - S // 2, dtype=torch.bool)], 1)[:, None, None]",
    "F.pad(pad[:, 1:], (1, 0), value=1).bool()[:, None, None]",
    "ids[:, None, :L, None] == ids[:, None, None, :S]",
    "ids[:, None, -L:, None] > ids[:, None, None, -S:]",
    "ids.int()[:, None, :L, None] - ids.int()[:, None, None, :S] <= 1",
    "ids.float()[:, None, :L, None] == ids.float()[:, None, None, :S]",
    "(ids[:, :L] != 1)[:, None, :, None]",
    "torch.vmap(torch.vmap(lambda x, y: ids[0][x] == ids[0][y], (None, 0)), (0, None))(i[:, 0], j)",
    "torch.vmap(lambda x: x + {a} >= j)(i[:, 0])",
    "j <= i + torch.arange(H).view(H, 1, 1) * {a}",
    "torch.ones(L, S, dtype=torch.bool).tril({a})",
    "torch.triu(torch.ones(L, S), {a}) == 0",
    "torch.ones(S, L).triu({a}).bool().T",
    "torch.eye(L, S, dtype=torch.bool)",
    "torch.ones(L, S, dtype=torch.bool)",
    "torch.ones(2 * L, S + 3).tril().bool()[::2, 3:]",
    "torch.cat([torch.ones(1, S), torch.ones(L, S).tril()])[:L].bool()",
    "torch.ones(L, S, dtype=torch.long).cumsum(1) <= i + {a}",
    "stamps[:, None, :L, None] - stamps[:, None, None, :S] <= {n} * 3",
    "(stamps[:, None, :L, None] - stamps[:, None, None, :S]).abs() < limit",
    "stamps[:, None, :L, None] - stamps[:, None, None, :S] == {a}",
    "stamps[:, None, None, :S] > stamps[:, None, :L, None] - {n}",
    "stamps[:, None, None, :S] + {n} >= stamps[:, None, :L, None] * 2",
    "-stamps[:, None, :L, None] + stamps[:, None, None, :S] > -limit",
    "stamps[:, None, :L, None] // {n} - {a} >= stamps[:, None, None, :S] // {n} + j",
    "(stamps[:, None, :L, None] + stamps[:, None, None, :S]) % {n} == 0",
    "i - j + {a} <= stamps[:, None, :L, None]",
    "j <= i + stamps[0, 0]",
    "(i - j).abs() <= limit",
    "j > i - limit",
    "j < i + limit",
    "(i - j).abs() <= 9223372036854775807",
    "j <= i + 9223372036854775800",
    "i - j > -9223372036854775807 - 1 + {n}",
    "dense",
    "dense[:, :1]",
    "dense[0, 0].flip(0)",
    "dense[:1, :, :1]",
    "dense.transpose(0, 1).reshape(B, H, L, S)",
    "dense[0, 0][i // {n}, j // {m}]",
    "bias > {a} * 0.2",
]
COMBINATIONS = [
    "{x} & {y}",
    "{x} & {y}",
    "{x} | {y}",
    "{x} ^ {y}",
    "{x} * {y}",
    "{x} == {y}",
    "torch.logical_and({x}, ~{y})",
    "torch.logical_or({x}, {y}).logical_not()",
    "({x}.int() + {y}.int()) > 1",
    "({x}.float() * {y}.float()).bool()",
    "torch.where({x}, {y}, False)",
    "(1 - {x}.long()) * {y} == 0",
]
# {m} is a fresh [B, 1, L, S] or [L, S] tensor.
WRITES = [
    "{m}[..., 0] = True",
    "{m}[..., :{n}, :] = False",
    "{m}[..., {n}::2] = True",
    "{m}[..., -1, :].fill_(False)",
    "{m}.mT[..., :{n}, {n}:] = False",
    "{m}[..., : S // 2] &= (j <= i)[:, : S // 2]",
    "{m} |= j == i",
    "{m}.logical_not_()",
    "{m}.tril_({n})",
    "{m}.masked_fill_(j > i + {n}, False)",
    "{m}.view(-1)[::3] = False",
    "{m}.diagonal(0, -2, -1).fill_(True)",
    "{m}[..., order[:2]] = False",
    "{m}[(j > i).expand_as({m})] = False",
]
# Turns the boolean {m} into something to add to the scores.
BIASES = [
    "torch.where({m}, 0.0, {fill}).to(dtype)",
    "torch.zeros({m}.shape, dtype=dtype).masked_fill(~{m}, {fill})",
    "torch.zeros_like({m}, dtype=dtype).masked_fill_({m} == 0, {fill})",
    "torch.where({m}, bias, {fill})",
    "torch.where({m}, torch.tensor(0.0, dtype=dtype), {fill}) + bias",
    "torch.where({m}, 0.0, {fill}).to(dtype) + (bias[:, :, :1] + 1)",
    "torch.where({m}, 0.0, {fill}).to(dtype) + (0.1 * (j - i)).to(dtype)",
    "torch.where({m}, 0.0, {fill}).to(dtype).cumsum(0)[:1] if {m}.dim() > 2 else {m}.to(dtype)",
    "{m}.to(dtype)",
    "torch.where({m}, 0.0, {fill}).float()",
]
FINITE_BIASES = [
    "(1.0 - {m}.to(dtype)) * {fill}",
    "(1 - {m} * pad[:, None, None, :].to(dtype)) * {fill}",
    "torch.full((L, S), {fill}, dtype=dtype) * ~{m}",
    "torch.where({m}, 0.0, {fill}).to(dtype) + (1 - pad[:, None, None].to(dtype)) * {fill}",
]
FILLS = ["float('-inf')", "float('-inf')", "torch.finfo(dtype).min", "torch.finfo(dtype).min", "-10000.0", "-1e9"]


class MaskWriter:
    def __init__(self, rng, lines):
        self.rng, self.lines = rng, lines

    def fill_in(self, template, **names):
        rng = self.rng
        numbers = {"a": rng.randint(-4, 4), "n": rng.randint(1, 6), "m": rng.randint(1, 6)}
        return template.format(**numbers | names)

    def assign(self, expression):
        name = f"m{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def boolean(self, depth=2):
        rng = self.rng
        if depth and rng.random() < 0.55:
            x, y = self.boolean(depth - 1), self.boolean(depth - 1)
            return self.assign(self.fill_in(rng.choice(COMBINATIONS), x=x, y=y))
        if depth and rng.random() < 0.3:
            mask = self.assign(f"({self.boolean(depth - 1)} & torch.ones(L, S, dtype=torch.bool)).contiguous()")
            # A view taken before the writes sees them, and a copy does not.
            earlier = self.assign(rng.choice([f"{mask}[..., :, :]", f"~{mask}", f"{mask}.cumsum(-1) > 1", mask]))
            for _ in range(rng.randint(1, 2)):
                self.lines.append(self.fill_in(rng.choice(WRITES), m=mask))
            return self.assign(rng.choice([mask, earlier, f"{mask} ^ {earlier}"]))
        return self.assign(self.fill_in(rng.choice(ATOMS)))

    def additive(self, fill):
        templates = BIASES if "inf'" in fill else BIASES + FINITE_BIASES
        return self.assign(self.fill_in(self.rng.choice(templates), m=self.boolean(), fill=fill))
