"""The body of Bedrock's Converse API, which Amazon's Nova models take too."""

from typing import Any

from .anthropic import stop_reason_of
from .reading import Chat, Fields, Json, arguments_of, as_json, data_url, field_of, function_tool, named_tool


def recognises(body: Json) -> bool:
    """Unlike OpenAI's, its parts have no type."""
    messages = body.get("messages")
    content = field_of(messages[0], "content") if isinstance(messages, list) and messages else None
    return isinstance(content, list) and not any(field_of(part, "type") for part in content)


def translate(body: Any, path: str) -> Json:
    with Fields(body, path, either_case=True) as fields:
        fields.ignore("schema_version", "request_metadata", "performance_config", "service_tier")
        chat = Chat()
        _read_blocks(fields, "system", "system", chat)
        for message in fields.objects("messages"):
            _read_blocks(message, "content", message.choice("role", ("user", "assistant"), "user"), chat)
        with (
            fields.object("inference_config") as config,
            fields.object("additional_model_request_fields") as more,
        ):
            same = {name: name for name in ("max_tokens", "temperature", "top_p", "top_k")}
            given = config.renamed(**same, max_new_tokens="max_tokens", stop_sequences="stop") | more.renamed(
                top_k="top_k"
            )
        return given | chat.parameters(continues=True) | _tools(fields)


def _read_blocks(holder: Fields, name: str, role: str, chat: Chat) -> None:
    for block in holder.objects(name):
        block.ignore("cache_point", "reasoning_content")
        if "text" in block:
            chat.say(role, block.text("text"))
        elif "image" in block:
            with block.object("image") as image, image.object("source") as source:
                if "s3_location" in source:
                    raise source.unsupported("s3_location")
                chat.show(role, data_url(f"image/{image.text('format')}", source.text("bytes")))
        elif "tool_use" in block:
            with block.object("tool_use") as call:
                chat.call(call.take("tool_use_id"), call.text("name"), call.take("input", {}))
        elif "tool_result" in block:
            with block.object("tool_result") as result:
                parts = result.objects("content")
                texts = [
                    as_json(part.take("json")) if "json" in part else part.text("text") for part in parts
                ]
                opening = "Error: " if result.take("status") == "error" else ""
                chat.answer(result.take("tool_use_id"), opening + "\n".join(texts))


def _tools(fields: Fields) -> Json:
    tools = []
    with fields.object("tool_config") as config, config.object("tool_choice") as choice:
        for tool in config.objects("tools"):
            tool.ignore("cache_point")
            if "tool_spec" in tool:
                with tool.object("tool_spec") as spec, spec.object("input_schema") as schema:
                    name, description, strict = map(spec.take, ("name", "description", "strict"))
                    tools.append(function_tool(name, description, schema.take("json"), strict))
        mode: Any = "required" if "any" in choice else "auto"
        choice.ignore("any", "auto")
        if "tool" in choice:
            with choice.object("tool") as tool:
                mode = named_tool(tool.text("name"))
    return {"tools": tools, "tool_choice": mode}


def output_of(response: Json) -> Json:
    choice = response["choices"][0]
    reply = choice["message"]
    content: list[Json] = []
    if reply.get("reasoning_content"):
        content.append({"reasoningContent": {"reasoningText": {"text": reply["reasoning_content"]}}})
    if reply["content"] is not None:
        content.append({"text": reply["content"]})
    for call in reply.get("tool_calls", ()):
        content.append(
            {
                "toolUse": {
                    "toolUseId": call["id"],
                    "name": call["function"]["name"],
                    "input": arguments_of(call),
                }
            }
        )
    usage = response["usage"]
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": stop_reason_of(choice),
        "usage": {
            "inputTokens": usage["prompt_tokens"],
            "outputTokens": usage["completion_tokens"],
            "totalTokens": usage["total_tokens"],
        },
        "metrics": {"latencyMs": 0},
    }
