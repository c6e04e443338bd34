using System;
using System.Collections.Generic;
using System.Globalization;
using System.Text;

namespace Inlay.Interop
{
    /// <summary>From C#'s values to an <c>lm_prompt</c> and an <c>lm_turn</c>.</summary>
    internal static unsafe class Turns
    {
        /// <summary>As JSON, since an <c>lm_message</c> would end at a NUL, which a reply can hold.</summary>
        public static lm_prompt Prompt(HostMemory memory, IReadOnlyList<Message> messages, TurnOptions? options)
        {
            var json = new StringBuilder("[");
            for (int index = 0; index < (messages ?? throw new ArgumentNullException(nameof(messages))).Count; index++)
            {
                AppendString(json.Append(index == 0 ? "{" : ",{").Append("\"role\":"), messages[index].Role, index);
                AppendString(json.Append(",\"content\":"), messages[index].Content, index);
                json.Append('}');
            }
            lm_prompt prompt = EmptyPrompt();
            prompt.messages_json = memory.CString(json.Append(']').ToString(), nameof(messages));
            prompt.variables = memory.CString(options?.Variables, nameof(options.Variables));
            return prompt;
        }

        public static lm_prompt Prompt(HostMemory memory, string text, TurnOptions? options)
        {
            lm_prompt prompt = EmptyPrompt();
            prompt.text = memory.Text(text, nameof(text), out int length);
            prompt.text_bytes = length;
            prompt.variables = memory.CString(options?.Variables, nameof(options.Variables));
            return prompt;
        }

        public static lm_turn Turn(HostMemory memory, TurnOptions options)
        {
            lm_turn turn;
            Native.lm_turn_init(&turn, (nuint)sizeof(lm_turn));
            turn.max_new_tokens = Arguments.OrDefault(options.MaxNewTokens, nameof(options.MaxNewTokens));
            turn.seed = options.Seed ?? BitConverter.ToUInt64(Guid.NewGuid().ToByteArray(), 0);
            turn.temperature = Arguments.OrDefault(options.Temperature, nameof(options.Temperature));
            turn.top_k = Arguments.OrDefault(options.TopK, nameof(options.TopK));
            turn.top_p = Arguments.OrDefault(options.TopP, nameof(options.TopP));
            turn.min_p = Arguments.OrDefault(options.MinP, nameof(options.MinP));
            turn.repetition_penalty = Arguments.OrDefault(options.RepetitionPenalty, nameof(options.RepetitionPenalty));
            turn.presence_penalty = options.PresencePenalty;
            turn.ignore_end_tokens = options.IgnoreEndTokens ? 1 : 0;
            IReadOnlyList<string> stop = options.Stop ?? Array.Empty<string>();
            turn.stop_count = stop.Count;
            turn.stop = (byte**)memory.Array<IntPtr>((int)turn.stop_count);
            for (int index = 0; index < turn.stop_count; index++)
            {
                turn.stop[index] = memory.CString(stop[index], nameof(options.Stop));
            }
            return turn;
        }

        private static lm_prompt EmptyPrompt()
        {
            lm_prompt prompt;
            Native.lm_prompt_init(&prompt, (nuint)sizeof(lm_prompt));
            return prompt;
        }

        private static void AppendString(StringBuilder json, string text, int index)
        {
            _ = HostMemory.ByteCount(text, "messages", index);
            json.Append('"');
            foreach (char character in text)
            {
                if (character is < ' ' or '"' or '\\')
                {
                    json.Append("\\u").Append(((int)character).ToString("x4", CultureInfo.InvariantCulture));
                }
                else
                {
                    json.Append(character);
                }
            }
            json.Append('"');
        }
    }
}
