"""GPT-2 in PyTorch, with the names of the published weights and without dropout."""

import torch
from torch import nn
from torch.nn import functional


class Conv1D(nn.Module):
    """GPT-2's linear layer, whose weight is the transpose of nn.Linear's."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Block(nn.Module):
    def __init__(self, width, heads, dense):
        super().__init__()
        self.heads = heads
        self.ln_1 = nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": dense(width, 3 * width), "c_proj": dense(width, width)}
        )
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict(
            {"c_fc": dense(width, 4 * width), "c_proj": dense(4 * width, width)}
        )

    def forward(self, x):
        qkv = self.attn.c_attn(self.ln_1(x)).unflatten(-1, (3 * self.heads, -1)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(*qkv.chunk(3, dim=1), is_causal=True)
        x = x + self.attn.c_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp.c_proj(functional.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, vocabulary, context, width, heads, layers, dense=Conv1D):
        super().__init__()
        self.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(vocabulary, width),
                "wpe": nn.Embedding(context, width),
                "h": nn.ModuleList(Block(width, heads, dense) for _ in range(layers)),
                "ln_f": nn.LayerNorm(width),
            }
        )
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        self.lm_head.weight = self.transformer.wte.weight
        for param in self.parameters():
            if param.ndim == 2:
                nn.init.normal_(param, std=0.02)

    def forward(self, tokens):
        x = self.transformer.wte(tokens) + self.transformer.wpe(torch.arange(tokens.shape[1]))
        for block in self.transformer.h:
            x = block(x)
        return self.lm_head(self.transformer.ln_f(x))


def groups(model):
    """Matrices, which decay, and vectors, which do not. Each comes with its name."""
    named = list(model.named_parameters())
    return [
        {"params": [(name, p) for name, p in named if p.ndim == 2], "weight_decay": 0.1},
        {"params": [(name, p) for name, p in named if p.ndim < 2], "weight_decay": 0.0},
    ]


def train(model, optimizer, scheduler, batches):
    """Returns the loss before each step."""
    losses = []
    for batch in batches:
        tokens = torch.tensor(batch, dtype=torch.long)
        logits = model(tokens[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses
