"""Generate, check and repair: the model reads Python's complaint about its code, and tries again."""

import ast
import re

import hpcbatch


def check(text):
    """Return the code and what is wrong with it. It only parses the code, since running it would need a sandbox."""
    code = found[1] if (found := re.search(r"```(?:python)?\n(.*?)(```|$)", text, re.DOTALL)) else text
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError) as error:
        return code, f"That is not valid Python: {error}."
    has_function = any(isinstance(node, ast.FunctionDef) and node.name == "answer" for node in tree.body)
    return code, None if has_function else "There is no function named answer."


async def solve(row, llm: hpcbatch.LLM):
    messages = [{"role": "user", "content": f"Write a Python function answer() that works out: {row['question']}"}]
    for _ in range(3):
        reply = await llm.chat(messages)
        code, fault = await llm.step(check, reply.text)
        if not fault:
            break
        messages += [reply.message, {"role": "user", "content": f"{fault} Write it again."}]
    return {"code": code, "is_valid": fault is None}
