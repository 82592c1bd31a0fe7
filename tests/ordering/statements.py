"""Finds the statements that order GPU work, and rewrites each so that a variable can cut it."""

import re
from dataclasses import dataclass

EVENT = r"(?<![\w.>:])(?:detail::)?"
# The start of a call, and what stands for it once it is cut. FIRST is its first argument.
CALLS = {
    r"\b(?:order_after|follow_home|note_use|hold_until|wait_until_idle)\((?!never)": "void()",
    r"\b(?:holds_\.add|holds_\.apply_to|follow|hold)\((?!address)": "void()",
    r"(?:service_?\.|passes\.|(?<![\w.>:]))finish\((?=queue|service|\))": "void()",
    r"\bcheck\((?=cuda\w+Synchronize|cudaStreamWaitEvent)": "void()",
    EVENT + r'wait\((?!\)|call,|what,|")': "void()",
    EVENT + r"done\((?!\))": "true",
    r"\.drained\(|\bbackend_?(?:\.|->)idle\(": "true",
    r"\blease_to_queue\(": "std::shared_ptr<Storage>(FIRST)",
}
PREDICATE = re.compile(r"(?:all_of|find_if_not)\(.*, ((?:detail::)?done)\)")
GATE = re.compile(r"const DriverGate::Pass (\w+)\((.*)\);")
LAYERS = "device memory codec net group model replication working reduce api io".split()
FOLDERS = [*(f"src/{layer}" for layer in LAYERS), "python/src"]


@dataclass(frozen=True)
class Statement:
    file: str
    line: int
    text: str


def end_of_group(text, opening):
    """The position after the bracket that closes the one at `opening`, and after its first item."""
    depth, first = 0, None
    for at in range(opening, len(text)):
        depth += (text[at] in "([{") - (text[at] in ")]}")
        if first is None and (depth == 0 or (depth == 1 and text[at] == ",")):
            first = at
        if depth == 0:
            return at + 1, first
    raise ValueError("a bracket is not closed")


def start_of_call(text, at):
    """Goes back over the object that a member function is called on."""
    depth = 0
    while depth > 0 or re.match(r"[\w.:)\]]", text[at - 1]) or text[at - 2 : at] == "->":
        depth += (text[at - 1] in ")]") - (text[at - 1] in "([")
        at -= 2 if text[at - 2 : at] == "->" else 1
    return at


def sites_in(text):
    """Each statement's start and end, and the texts to put there, with CUT for the switch."""
    code = re.sub(r"//.*", lambda comment: " " * len(comment[0]), text)
    for pattern, stand_in in CALLS.items():
        for match in re.finditer(pattern, code):
            start = start_of_call(code, match.start())
            if re.search(r"(\b(?!return|else)\w+|\w>) $", code[start - 20 : start]):
                continue  # A declaration, which has its type before it.
            end, first = end_of_group(code, match.end() - 1)
            without = stand_in.replace("FIRST", text[match.end() : first])
            yield start, end, f"(CUT ? {without} : ", ")"
    for match in PREDICATE.finditer(code):
        yield *match.span(1), "[](const auto& event) { return CUT || ", "(event); }"
    for match in GATE.finditer(code):
        yield (
            *match.span(),
            f"std::optional<DriverGate::Pass> pass; if (!CUT) pass.emplace({match[2]}); /*",
            "*/",
        )


def rewrite(file, text, statements):
    """Returns the new text, and adds what it finds to `statements`."""
    insertions = []
    for start, end, before, after in sorted(sites_in(text)):
        insertions += [
            (start, before.replace("CUT", f"::ordering::is_cut({len(statements)})")),
            (end, after),
        ]
        statements.append(
            Statement(file, text.count("\n", 0, start) + 1, " ".join(text[start:end].split()))
        )
    for at, piece in sorted(insertions, reverse=True):
        text = text[:at] + piece + text[at:]
    return text
