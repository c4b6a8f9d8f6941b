"""SentencePiece's .model files against that library, and their tokenizer.json against `tokenizers`."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from sentencepiece import SentencePieceProcessor
from tokenizers import normalizers, pre_tokenizers, processors
from vocabularies import (
    END,
    SAMPLES,
    SENTENCEPIECE,
    assert_agrees,
    converted,
    documents,
    ids_of,
    json_lines,
    read_pair,
    sentencepiece_model,
)

TEXTS = [*documents(400), "<s>The fox</s> is<s> ▁lazy▁▁x <0x41> <unk>", " ", "▁", f"{END}a {END} b"]
FORMS = {
    "llama 2": {},
    "normalized tokens": {"normalized": True},
    "mistral": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first", split=False)},
    "split": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="always", split=True)},
    "never": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="never", split=False)},
    "tokens across words, and unknown": {"kind": "no first space", "normalizer": normalizers.Replace(" ", "▁")},
}


def write_model(kind, path="own.model"):
    Path(path).write_bytes(sentencepiece_model(kind))
    return SentencePieceProcessor(model_file=str(path))


@pytest.mark.parametrize("kind", SENTENCEPIECE)
def test_a_model_file_gives_the_librarys_ids(cinch, kind):
    model = write_model(kind)
    assert_agrees(cinch, "own.model", TEXTS, model.encode(TEXTS))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_agrees_with_tokenizers(cinch, form):
    tokenizer = converted(**form)
    tokenizer.save("tokenizer.json")
    assert_agrees(cinch, ".", TEXTS, ids_of(tokenizer, TEXTS))


@pytest.mark.parametrize("kind", ["llama", "unigram", "llama 2", "mistral"])
def test_only_the_start_of_a_document_gets_a_space(cinch, kind):
    """Not a completion, and not the parts into which a long document is cut."""
    if kind in FORMS:
        tokenizer, path = converted(**FORMS[kind]), "tokenizer.json"
        tokenizer.save(path)

        def encode(text):
            return ids_of(tokenizer, [text])[0]
    else:
        encode, path = write_model(kind).encode, "own.model"
    long = " ".join(SAMPLES[:3]) * 1500
    records = [{"prompt": "The quick", "completion": rest} for rest in (" brown fox", ";", " " + long)]
    Path("chat.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    log = cinch.run(f"data prepare chat.jsonl --prompt-field prompt --eos 2 -t {path} -o chat").stderr
    assert "warning" not in log
    assert read_pair("chat") == [[*encode(record["prompt"] + record["completion"]), 2] for record in records]


def test_ids_decode_to_their_text(cinch):
    write_model("llama")
    Path("texts.jsonl").write_bytes(json_lines(SAMPLES))
    cinch.run("data prepare texts.jsonl -t own.model --bos 1 -o ids")
    assert cinch.run("data inspect ids -t own.model --decode").stdout == "".join(f"<s>{text}</s>" for text in SAMPLES)


def test_the_files_beside_a_model_name_its_special_tokens(cinch):
    model = write_model("llama", "tokenizer.model")
    config = {"bos_token": "<s>", "eos_token": END, "add_bos_token": True}
    Path("tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": {"600": {"content": END}}}))
    Path("texts.jsonl").write_bytes(json_lines(["The fox", "<s>The<s>fox"]))
    cinch.run("data prepare texts.jsonl -t . -o ids")
    the, fox, end = model.encode("The"), model.encode("fox"), model.vocab_size()
    assert read_pair("ids") == [[1, *the, *fox, end], [1, *the, 1, *fox, end]]


@pytest.mark.parametrize("file", ["own.model", "tokenizer.json"])
def test_a_tokenizer_travels_with_its_model(cinch, file):
    """Through a run, an export and an import, where it still reads prompts and targets and spells what is written."""
    model, tokenizer = write_model("llama"), converted()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save("tokenizer.json")
    cinch.run(f"data prepare train.txt -t {file} --bos 1 --eos 2 -o ids")
    cinch.train(f"data.train=ids data.tokenizer={file} data.bos=1 data.eos=2 model.vocab=640 train.steps=1")
    Path(file).unlink()
    cinch.run("export run hub")
    shutil.rmtree("run")
    assert "not carried over" not in cinch.run("import hub back").stderr
    assert yaml.safe_load(Path("back/config.yaml").read_text())["data"]["eos"] == 2

    written = json.loads(cinch.run("generate back --prompt 'The quick' --tokens 8 --json").stdout)
    assert written["prompt_ids"] == [1, *model.encode("The quick")]
    assert "The quick" + written["text"] == model.decode(written["prompt_ids"] + written["ids"])
    Path("task.jsonl").write_text(json.dumps({"prompt": "The quick", "target": " brown fox"}))
    assert json.loads(cinch.run("eval back task.jsonl --json").stdout)["tasks"][0]["tokens"] == len(
        model.encode("brown fox")
    )
