"""The starter model's real weights, through the official Anthropic client."""

import anthropic
import pydantic
import pytest

GREEDY = {"model": "any", "max_tokens": 60, "extra_body": {"temperature": 0}}
BRIEF = "Answer in one short sentence."


class Capital(pydantic.BaseModel):
    city: str


def question(country):
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def test_the_model_is_listed(claude):
    (model,) = claude.models.list()
    assert "granite" in model.display_name.lower()


def test_a_message_is_streamed_and_its_follow_up_reuses_it(claude):
    with claude.messages.stream(system=BRIEF, messages=question("Norway"), **GREEDY) as stream:
        text = "".join(stream.text_stream)
        first = stream.get_final_message()
    assert "Oslo" in text
    assert (first.content[0].text, first.stop_reason) == (text, "end_turn")

    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": "And of Sweden?"}]
    messages = question("Norway") + turns
    second = claude.messages.create(system=BRIEF, messages=messages, stop_sequences=["holm"], **GREEDY)
    assert second.content[0].text.endswith("Stock")
    assert (second.stop_reason, second.stop_sequence) == ("stop_sequence", "holm")
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.cache_read_input_tokens
    counted = claude.messages.count_tokens(model="any", system=BRIEF, messages=messages)
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_the_stream_helper_assembles_a_forced_call(claude):
    tools = [{"name": "answer", "description": "Give the answer", "input_schema": Capital.model_json_schema()}]
    options = {"system": BRIEF, "tools": tools, "tool_choice": {"type": "tool", "name": "answer"}, **GREEDY}
    with claude.messages.stream(messages=question("Poland"), **options) as stream:
        message = stream.get_final_message()
    (call,) = message.content
    assert (message.stop_reason, call.name, call.input) == ("tool_use", "answer", {"city": "Warsaw"})


def test_an_answer_is_parsed_by_its_schema(claude):
    message = claude.messages.parse(system=BRIEF, messages=question("Austria"), output_format=Capital, **GREEDY)
    assert message.parsed_output.city == "Vienna"


def test_bad_requests_raise(claude):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > \d+ maximum"):
        claude.messages.create(messages=question("Peru " * 3000), **GREEDY)
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(messages=question("Peru"), **GREEDY)
