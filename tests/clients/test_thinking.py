"""Thinking, a call and its result, through each official client's stream helper. A script stands in for the model."""

import json

import openai

PROPERTIES = {"a": {"type": "integer"}, "b": {"type": "integer"}, "note": {"type": "string"}}
SCHEMA = {"type": "object", "properties": PROPERTIES}
ARGUMENTS = {"a": 3, "b": 4, "note": "007"}
QUESTION = {"role": "user", "content": "What is 3 + 4?"}


def test_chat_completions(thinking_client):
    options = {"model": "any", "tools": [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]}
    usage = {"include_usage": True}
    with thinking_client.chat.completions.stream(messages=[QUESTION], stream_options=usage, **options) as stream:
        first = stream.get_final_completion()
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (message.reasoning_content, message.content) == ("Hm.", "Adding.")
    assert json.loads(call.function.arguments) == ARGUMENTS

    result = {"role": "tool", "tool_call_id": call.id, "content": "7"}
    second = thinking_client.chat.completions.create(messages=[QUESTION, message, result], **options)
    openai.types.chat.ChatCompletion.model_validate(second.to_dict())
    assert second.choices[0].message.content == "It is 7."
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_responses(thinking_client):
    options = {"model": "any", "tools": [{"type": "function", "name": "add", "parameters": SCHEMA}]}
    with thinking_client.responses.stream(input=[QUESTION], **options) as stream:
        first = stream.get_final_response()
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Hm.", "Adding.")
    assert json.loads(call.arguments) == ARGUMENTS

    items = [QUESTION, *first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "7"}]
    second = thinking_client.responses.create(input=items, **options)
    assert second.output_text == "It is 7."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1

    for event in thinking_client.responses.create(input=[QUESTION], stream=True, **options):
        type(event).model_validate(event.to_dict())


def test_messages(thinking_claude):
    thinking = {"type": "enabled", "budget_tokens": 2000}
    tools = [{"name": "add", "input_schema": SCHEMA}]
    options = {"model": "any", "max_tokens": 4000, "thinking": thinking, "tools": tools}
    with thinking_claude.messages.stream(messages=[QUESTION], **options) as stream:
        first = stream.get_final_message()
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.input) == ("Hm.", "Adding.", ARGUMENTS)

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "7"}]}
    messages = [QUESTION, {"role": "assistant", "content": first.content}, result]
    second = thinking_claude.messages.create(messages=messages, **options)
    assert second.content[1].text == "It is 7."
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.output_tokens - 1

    for event in thinking_claude.messages.create(messages=[QUESTION], stream=True, **options):
        type(event).model_validate(event.to_dict())
