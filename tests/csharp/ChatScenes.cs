using System;
using System.Collections.Generic;
using System.Linq;
using System.Threading;
using System.Threading.Tasks;
using Inlay;
using static Host.Program;

namespace Host
{
    internal static class ChatScenes
    {
        public static TurnOptions Greedy => new() { MaxNewTokens = 24, Temperature = 0, IgnoreEndTokens = true };

        private static TurnOptions Endless => new() { Temperature = 0, IgnoreEndTokens = true };

        public static Message[] Asking(string text) => new[] { Message.System("Be brief."), Message.User(text) };

        public static void Chat()
        {
            using var model = LanguageModel.Load(Model, Program.Device, conversations: Texts.Length, maxContext: 512);
            Conversation first = model.Conversations[0];
            string[] replies = Texts.Select(text => string.Concat(first.Chat(Asking(text), Greedy))).ToArray();
            Array.ForEach(replies, PrintText);
            var sampled = new TurnOptions
            {
                MaxNewTokens = 24,
                Seed = ulong.MaxValue - 7,
                Temperature = 1.5f,
                TopK = 40,
                TopP = 0.9f,
                MinP = 0.01f,
                RepetitionPenalty = 1.2f,
                PresencePenalty = 0.5f,
                IgnoreEndTokens = true,
            };
            PrintText(string.Concat(first.Generate(Texts[0], sampled)));

            IEnumerable<Task<string>> together =
                Texts.Select((text, index) => Joined(model.Conversations[index].ChatAsync(Asking(text), Greedy)));
            Expect.Same(Task.WhenAll(together).Result, replies);
            Expect.Same(InFrames(model), replies);

            byte[] saved = first.SaveState();
            using var later =
                LanguageModel.Load(Pack.Root, Program.Device, maxContext: 512, options: new Pack().Options());
            later.Conversations[0].LoadState(saved);
            Expect.That(string.Concat(later.Conversations[0].Chat(Asking(Texts[0]), Greedy)) == replies[0]);
            Expect.That(later.Conversations[0].Poll().ReusedTokens > 0);
        }

        public static void Endings()
        {
            using var model = LanguageModel.Load(Model, Program.Device, maxContext: 256);
            (Conversation talk, Message[] asking) = (model.Conversations[0], Asking(Texts[0]));
            string[] pieces = talk.Chat(asking, Greedy).ToArray();
            Expect.That(pieces.Length > 4 && talk.Poll().End == ReplyEnd.Limit);

            Expect.Same(talk.Chat(asking, Endless).Take(2), pieces.Take(2));
            Expect.That(talk.Poll().End == ReplyEnd.Cancelled);
            foreach (bool isAsync in new[] { false, true })
            {
                using var source = new CancellationTokenSource();
                int count = 0;
                void CancelAtSecond(string piece)
                {
                    if (++count == 2)
                    {
                        source.Cancel();
                    }
                }
                Expect.Throws<OperationCanceledException>(() => _ = isAsync
                    ? Joined(talk.ChatAsync(asking, Endless), CancelAtSecond, source.Token).GetAwaiter().GetResult()
                    : Joined(talk.Chat(asking, Endless, source.Token), CancelAtSecond));
                Expect.That(count == 2 && talk.Poll().End == ReplyEnd.Cancelled);
            }

            string whole = string.Concat(pieces);
            TurnOptions stopping = Greedy;
            stopping.Stop = new[] { "never said", pieces[3] };
            string beforeStop = whole[..whole.IndexOf(pieces[3], StringComparison.Ordinal)];
            Expect.That(string.Concat(talk.Chat(asking, stopping)) == beforeStop);
            Expect.Throws<InlayException>(() => _ = string.Concat(talk.Chat(asking, Endless)), "the context is full");
            Expect.Throws<ArgumentException>(() => talk.Begin(Asking("🙂"[..1])), "messages[1]");
            Expect.Throws<ArgumentException>(() => talk.Begin(asking, new TurnOptions { TopK = -1 }), "TopK");
            Expect.Throws<InlayException>(() => talk.LoadState(new byte[99]));

            // A stream that has been overtaken leaves the new reply alone.
            using (IEnumerator<string> overtaken = talk.Chat(asking, Endless).GetEnumerator())
            {
                overtaken.MoveNext();
                Expect.Throws<InlayException>(() => talk.Begin(asking));
                talk.Cancel();
                talk.Begin(asking, Greedy);
                Expect.Throws<InvalidOperationException>(() => overtaken.MoveNext(), "another turn");
            }
            while (model.Step(64) > 0)
            {
            }
            Expect.That(talk.Poll().Text == whole);
        }

        private static string[] InFrames(LanguageModel model)
        {
            var replies = new string[Texts.Length];
            for (int index = 0; index < Texts.Length; index++)
            {
                model.Conversations[index].Begin(Asking(Texts[index]), Greedy);
            }
            for (bool isTalking = true; isTalking;)
            {
                Expect.That(model.Step(256) <= 256);
                ReplyPiece[] pieces = model.Conversations.Select(conversation => conversation.Poll()).ToArray();
                replies = replies.Zip(pieces, (reply, piece) => reply + piece.Text).ToArray();
                isTalking = pieces.Any(piece => piece.End == ReplyEnd.NotYet);
            }
            return replies;
        }

        private static string Joined(IEnumerable<string> pieces, Action<string> onPiece)
        {
            string text = "";
            foreach (string piece in pieces)
            {
                text += piece;
                onPiece(piece);
            }
            return text;
        }

        private static async Task<string> Joined(
            IAsyncEnumerable<string> pieces, Action<string>? onPiece = null, CancellationToken token = default)
        {
            string text = "";
            await foreach (string piece in pieces.WithCancellation(token))
            {
                text += piece;
                onPiece?.Invoke(piece);
            }
            return text;
        }
    }
}
