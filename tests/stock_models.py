"""Small stock models, unmodified. Each function gives one, an ordinary loss and a batch."""

import torch
import transformers as hf
from torch import nn

from clipping_tools import classify

RECORDS, LENGTH, WORDS = 5, 9, 200
WIDTHS = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 80,
}
TEXT = WIDTHS | {"vocab_size": WORDS}


def words():
    return torch.randint(3, WORDS, (RECORDS, LENGTH))


def classes():
    return torch.randint(3, (RECORDS,))


def mask():
    return (torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (RECORDS, 1))).long()


def of_text(model, batch):
    return model(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss


def of_pixels(model, batch):
    return model(pixel_values=batch[0], labels=batch[1]).loss


def next_word(model):
    tokens, kept = words(), mask()
    return model, of_text, (tokens, kept, tokens.where(kept == 1, -100))


class Tagger(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.table = nn.Embedding(WORDS, 48, padding_idx=7)
        self.body, self.top = body, nn.Linear(48, 3)

    def forward(self, tokens):
        states = self.body(self.table(tokens))
        return self.top((states[0] if isinstance(states, tuple) else states).mean(1))


def tagged(body):
    tokens = words()
    tokens[:, -2] = 7
    return Tagger(body), classify, (tokens, classes())


def mlp():
    model = nn.Sequential(nn.Linear(12, 30), nn.ReLU(inplace=True), nn.Linear(30, 3))
    return model, classify, (torch.randn(RECORDS, 12), classes())


def norm_loss():
    batch = torch.randn(RECORDS, 12), torch.randn(RECORDS, 3)
    return nn.Linear(12, 3), lambda model, b: (model(b[0]) - b[1]).norm(), batch


def cnn():
    layers = [nn.Conv2d(3, 6, 3, padding=1, padding_mode="circular"), nn.GroupNorm(2, 6)]
    layers += [nn.ConvTranspose2d(6, 4, 2), nn.MaxPool2d(3), nn.Flatten(), nn.Linear(36, 3)]
    return nn.Sequential(*layers), classify, (torch.randn(RECORDS, 3, 8, 8), classes())


def lstm():
    return tagged(nn.LSTM(48, 48, batch_first=True))


def gru():
    return tagged(nn.GRU(48, 24, batch_first=True, bidirectional=True))


def encoder():
    return tagged(nn.TransformerEncoderLayer(48, 2, 80, 0.0, batch_first=True))


def bag():
    model = nn.Sequential(nn.EmbeddingBag(WORDS, 16), nn.Linear(16, 3))
    return model, classify, (words(), classes())


def bert():
    dry = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = hf.BertForSequenceClassification(hf.BertConfig(**TEXT, **dry, num_labels=3))
    return model, of_text, (words(), mask(), classes())


def gpt2():
    config = hf.GPT2Config(vocab_size=WORDS, n_embd=48, n_layer=2, n_head=2)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0
    return next_word(hf.GPT2LMHeadModel(config))


def llama():
    return next_word(hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, tie_word_embeddings=True)))


def lora():
    import peft

    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
    return next_word(peft.get_peft_model(gpt2()[0], peft.LoraConfig(r=4, **options)))


def checkpointed():
    model = gpt2()[0]
    model.gradient_checkpointing_enable()
    return next_word(model)


def opt():
    sizes = {key: value for key, value in TEXT.items() if key != "intermediate_size"}
    return next_word(hf.OPTForCausalLM(hf.OPTConfig(**sizes, ffn_dim=80, dropout=0)))


def t5():
    sizes = {
        "vocab_size": WORDS,
        "d_model": 48,
        "d_kv": 24,
        "d_ff": 80,
        "num_layers": 1,
        "num_heads": 2,
    }
    config = hf.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config), of_text, (words(), mask(), words())


def bart():
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 40}
    sizes = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in halves.items()}
    config = hf.BartConfig(vocab_size=WORDS, d_model=32, dropout=0, **sizes)
    return hf.BartForConditionalGeneration(config).eval(), of_text, (words(), mask(), words())


def vit():
    config = hf.ViTConfig(**WIDTHS, image_size=12, patch_size=4, num_labels=3)
    batch = torch.randn(RECORDS, 3, 12, 12), classes()
    return hf.ViTForImageClassification(config), of_pixels, batch


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    batch = torch.randn(RECORDS, 3, 16, 16), classes()
    return hf.ResNetForImageClassification(config).eval(), of_pixels, batch


def mixtral():
    config = hf.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=4)
    return next_word(hf.MixtralForCausalLM(config))


ALL = [mlp, norm_loss, cnn, lstm, gru, encoder, bag, bert, gpt2, llama, lora, checkpointed]
ALL += [opt, t5, bart, vit, resnet, mixtral]
