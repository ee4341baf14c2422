"""An export's tokenizer and chat template, run in Node.js. Python's are the reference."""

import json
import shutil

import pytest
import torchwick
from tokenizers import pre_tokenizers
from torchwick._export import comparing, scripts, tokenizing
from torchwick._weights import probes

from tests.support.exports import byte_tokenizer, needs_npm
from tests.support.llama_tools import SOURCE, TEXT, needs_llama_cpps_source, small_tokenizer

pytestmark = needs_npm

ODD = "\x85 \ufeff\x1c It's ٣٤5 ²½ Ⅷ  \u3000x\u200b y\r\n\r\n😀👩\u200d💻 e\u0301 ǅ İß 'S 'Ll \xa0\x00 <0x41> ▁ a▁b "
CONVERSATIONS = [
    *probes.CONVERSATIONS,
    probes.conversation(ODD, ODD, ODD, system=ODD),
    probes.conversation("", "", ""),
    probes.conversation("Hi", "\n\n  indented</think>\n\n  more", "/no_think <tool_response>x</tool_response>", "</s>"),
    probes.conversation("Say 1,234.5 km at 10:30 on 2 May 2024, Dr. Who!", system="/think Today is {{ date }}."),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    scripts.write_scripts(folder, with_chat_page=False)
    assert tokenizing._install_libraries(folder) is None
    return folder


def prompt_for(tokenizer, messages):
    return probes.prompts_for(messages, tokenizer)[1][0]


def differences(site, tokenizer, *inputs):
    return comparing.differences(site, tokenizing.entry_for(tokenizer, site), tokenizer, *inputs)


EXPRESSIONS = r"""
s.strip() | s.lstrip('\n ') | s.rstrip('\ned. ') | s.strip('😀 \n') | s.strip('') | s.strip(none) | (s|trim('\n'))
s.split() | s.split(none, 1) | s.split(' ', maxsplit=2) | s.rsplit(none, 1) | s.rsplit('e', 1) | s.splitlines()
s.splitlines(true) | s.partition('e') | s.rpartition('e') | s.rpartition('?!') | s.replace('e', '$&', 1)
s.replace('', '-', 3) | s.removeprefix('\n') | s.removesuffix('') | s.startswith(('x', '\n')) | s.endswith('t', 0, 5)
s.find('e') | s.rfind('e') | s.find('e', -6) | s.count('e') | '-'.join(s) | '{}{{{}}}{n}'.format(s, 1, n=none)
'ab cD-éf it\'s'.title() | ('ab cD-éf it\'s'|title) | 'aB'.capitalize() | s.isspace() | '12'.isdigit() | 'a1'.islower()
(s|length) | s[:1] | s[-1] | s[::-1] | s[5:-20:-1] | s[99] | (s|first) | (s|last) | (s|list) | (s|reverse) | (s|indent)
(s|indent(2, true, true)) | (s|tojson) | (s|tojson(ensure_ascii=true)) | (s|e|string) | s * 2 | ('%s %d%%' % (s, 3))
m | (m|string) | (m|tojson(indent=2, sort_keys=true)) | ([1.0, 0.00001, [], {}]|tojson(indent=0))
none | true | 1.0 | 7 / 2 | -7 // 2 | -7 % 3 | 2 ** 70 | 'a' ~ none ~ true ~ absent | [s, none, (1, 'a')] | ('1.9'|int)
'1' == 1 | '' == 0 | none == absent | [1] == [1] | m == m.copy() | [1] in [[1]] | 1 < 2 < 2 | 'a' < 'B' | ('x1'|int(5))
m is iterable | absent is iterable | true is number | 4 is divisibleby 2 | false is sameas false | 3 is not in [1, 3]
(absent|length) | (absent|trim) | (absent|list) | (none|string) | (absent|default) | (none|default('x')) | m.get('no')
(messages|selectattr('role', 'in', ['user'])|map(attribute='role')|map('upper')|join(', ')) | ([1, none]|join)
(true if []|select else false) | (messages|rejectattr('no', 'defined')|list|length) | ([3, 1]|min) | ([3, 1]|sum)
(['b', 'A', 'a']|unique|sort|list) | (m|dictsort) | (m|items|list) | {'items': 1}['items'] | {1: 2}[1] | dict(a=1)
(range(5, 0, -2)|list) | strftime_now('%A %-d %B %Y, %d %b %y %H:%M:%S %I%p') | tools | bos_token | eos_token
"""
STATEMENTS = [
    "{% set n = 0 %}{% for i in range(3) %}{{ n }}{% set n = n + 1 %}{% endfor %}{{ n }}",
    "{% set ns = namespace(n=0) %}{% for i in s %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}",
    "{% for i in range(4) %}a{% if i == 1 %}b{% continue %}{% elif i == 2 %}c{% break %}{% endif %}d{% endfor %}",
    "{% for k, v in m.items() if k != 'role' %}{{ loop.revindex }}{{ loop.cycle(k, v) }}{% else %}none{% endfor %}",
    "{% for i in absent %}{% else %}empty{% endfor %}{% for k in m %}{{ k }}{{ loop.previtem }}{% endfor %}",
    "{% macro f(a, b=2) %}{{ a }}{{ b }}{{ caller(a) if caller }}{% endmacro %}{{ f(b=1) }}"
    "{% call(x) f(5) %}<{{ x }}>{% endcall %}",
    "{% set t %} x {% endset %}{% filter upper %}{{ t }}{% endfilter %}{% set a, b = 1, 2 %}{{ b }}",
    "a\r\n  {% if true %}\r\n  b\r\n  {%+ endif +%}\r\n {# c #}\n  {{ 1 }}  {% if true %} {% endif -%} \n d",
    "{{ '%}\n -}\n  {% x' }}{{ {'a': {'b': 1}} }} -}\n  {-{% raw %}\n {{ x }}\n  {% endraw %}\nz",
    "{% generation %}\n a {%- endgeneration -%} b",
]


def test_expressions_and_statements_give_what_jinja_gives(site):
    """One template has them all, and a conversation's first message picks one."""
    expressions = [each for line in EXPRESSIONS.strip().splitlines() for each in line.split(" | ")]
    cases = {text: "{{ " + text + " }}" for text in expressions} | {text: text for text in STATEMENTS}
    branches = "".join(f"{{% elif messages[0].content == '{n}' %}}{each}" for n, each in enumerate(cases.values()))
    start = "{% set m = messages[-1] %}{% set s = m.content %}{% if messages|length == 1 %}{{ s }}"
    tokenizer = byte_tokenizer(chat_template=start + branches + "{% endif %}")
    texts = '\n  It\'s 😀 <here>\r\n\n\x85\ufeff "indented".  \n', ""
    conversations = [probes.conversation(str(number), text) for number in range(len(cases)) for text in texts]
    refused = [list(cases)[int(each[0]["content"])] for each in conversations if prompt_for(tokenizer, each) is None]
    assert refused == []
    assert differences(site, tokenizer, (), conversations) == ([], [])


def test_a_template_for_images_gets_its_text_in_parts(site):
    tokenizer = byte_tokenizer(chat_template="{% for part in messages[0].content %}{{ part.text }}{% endfor %}")
    assert prompt_for(tokenizer, probes.conversation("Hi")) == "Hi"
    assert differences(site, tokenizer) == ([], [])


@pytest.mark.parametrize(
    "words",
    [
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)],
        [pre_tokenizers.Metaspace(), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)],
    ],
)
def test_words_are_cut_where_python_cuts_them(site, words):
    """These merges join anything in the text, so every cut shows."""
    uncut = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = small_tokenizer(700, [ODD, ODD.replace(" ", "▁")], uncut)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(words)
    assert differences(site, tokenizer, [ODD], ()) == ([], [])


@pytest.fixture
def write_tokenizer(site, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "_install_libraries", lambda _: None)
    return lambda tokenizer: tokenizing.write_tokenizer(tokenizer, shutil.copytree(site, tmp_path / "site"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[0].content|wordwrap(5) }}", "it fails .*the filter wordwrap is not supported"),
        # Jinja escapes what is added to text that is marked as safe.
        ("{{ '<'|safe + messages[-1].content + '<' }}", "it gives '<Hello<', and Python '<Hello&lt;'"),
        ({"tool_use": "{{ tools }}"}, "the chat templates tool_use are left out"),
    ],
)
def test_a_template_that_the_page_would_fill_otherwise_is_named_and_left_out(write_tokenizer, template, message):
    with pytest.warns(UserWarning, match=message):
        assert write_tokenizer(byte_tokenizer(chat_template=template))["chatTemplate"] is None


def test_a_tokenizer_that_the_page_would_run_otherwise_is_named_and_left_out(write_tokenizer):
    tokenizer = small_tokenizer()
    words = [pre_tokenizers.Split(" ", "merged_with_next"), tokenizer.backend_tokenizer.pre_tokenizer]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(words)
    with pytest.warns(UserWarning, match="takes only token ids.*JavaScript's tokenizer differs"):
        assert write_tokenizer(tokenizer) is None


def llama_cpps(pattern):
    return pytest.mark.parametrize("path", sorted((SOURCE / "models").glob(pattern)), ids=lambda path: path.stem)


@pytest.mark.slow
@needs_llama_cpps_source
@llama_cpps("templates/*.jinja")
def test_llama_cpps_real_templates(site, path):
    tokenizer = byte_tokenizer(chat_template=path.read_bytes().decode(), bos_token="<start>")
    if all(prompt_for(tokenizer, each) is None for each in CONVERSATIONS):
        pytest.skip("Python cannot fill it with plain messages either")
    assert differences(site, tokenizer, (), CONVERSATIONS) == ([], [])


@pytest.mark.slow
@needs_llama_cpps_source
@llama_cpps("ggml-vocab-*.gguf")
def test_llama_cpps_real_vocabularies(site, path):
    try:
        tokenizer = torchwick.load_tokenizer(path)
    except OSError as error:
        pytest.skip(str(error))
    texts = (SOURCE / "models/ggml-vocab-qwen2.gguf.inp").read_text().split("\n__ggml_vocab_test__\n")
    marks = [f"a {mark} \n b{mark}{mark}c" for mark in list(tokenizer.get_added_vocab())[:30]]
    texts += [*probes.TEXTS, ODD, TEXT.read_text(), json.dumps(CONVERSATIONS), *marks]
    assert differences(site, tokenizer, texts, CONVERSATIONS) == ([], [])
