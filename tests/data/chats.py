from tests.data.support import target_text

END = "<|im_end|>"


def talk(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(**calls):
    return reply("", tool_calls=[{"function": {"name": name, "arguments": each}} for name, each in calls.items()])


def ids_of(row):
    return row.input_ids[: row.tokens].tolist()


def text_of(dataset, index=0):
    return dataset.tokenizer.decode(ids_of(dataset.train[index]))


def targets(dataset, index=0):
    return target_text(dataset.tokenizer, dataset.train[index])
