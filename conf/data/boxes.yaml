# A toy task for `objective.tools` that needs no files: the reply to "Kc" is the digit in that box.
_target_: lmexp.toys.Boxes
val_fraction: 0.1
seq_len: null
chat: true
template: >- # a chat template that is kept short, so that a step is quick
  {% for tool in tools or [] %}<|system|>{{ tool.function.name }}<|end|>{% endfor -%}
  {% for message in messages %}<|{{ message.role }}|>{{ message.content -}}
  {% for call in message.tool_calls or [] %}<tool_call>{{ call.function.name -}}
  {% for key, value in call.function.arguments.items() -%}
  <arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>{% endfor -%}
  <|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt else '' }}
special_tokens: [<|tool|>, <tool_call>, </tool_call>, <arg_key>, </arg_key>, <arg_value>, </arg_value>]
transform: null
val_transform: null
# unused: path val_path subset revision split val_split ignore_fields hold_out_first column
