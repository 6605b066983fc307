"""A tool loop: the model calls a calculator until it can answer."""

import ast
import json
import operator

import hpcbatch

PARAMETERS = {
    "type": "object",
    "properties": {"expression": {"type": "string", "pattern": "^[-+*/(). 0-9]{1,30}$"}},
    "required": ["expression"],
    "additionalProperties": False,
}
TOOLS = [{"name": "calculate", "description": "Works out arithmetic with + - * and /.", "parameters": PARAMETERS}]
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def evaluate(node):
    """Not `eval`: a tool runs with your rights, on whatever the model wrote."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -evaluate(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(left), evaluate(right))
    raise ValueError("only numbers and + - * / are allowed")


def run_tool(name, arguments):
    try:
        if name != "calculate":
            raise ValueError(f"there is no tool {name}")
        return str(evaluate(ast.parse(json.loads(arguments)["expression"].strip(), mode="eval").body))
    except Exception as error:  # The model reads it, and can try again.
        return f"Error: {error}"


async def solve(row, llm: hpcbatch.LLM):
    messages = [{"role": "user", "content": row["question"]}]
    for turn in range(4):
        # So small a model calls no tool of its own accord.
        reply = await llm.chat(messages, tools=TOOLS, tool_choice="auto" if turn else "calculate")
        messages.append(reply.message)
        if not reply.tool_calls:
            return {"answer": reply.text, "transcript": messages}
        for call in reply.tool_calls:
            result = await llm.step(run_tool, call.name, call.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return {"answer": None, "transcript": messages}
