using System;
using System.Collections.Generic;
using System.Runtime.CompilerServices;
using System.Threading;
using System.Threading.Tasks;
using Inlay.Interop;

namespace Inlay
{
    /// <summary>
    /// One of a model's conversations, with one reply at a time. Each turn passes all the messages so far, and only
    /// what is new in them is read.
    /// </summary>
    public sealed class Conversation
    {
        private readonly LanguageModel model;
        private readonly int number;
        // Counts turns and loads, so that a stream neither reads nor cancels a later reply than its own.
        private long turn;

        internal Conversation(LanguageModel model, int number) => (this.model, this.number) = (model, number);

        /// <summary>
        /// The assistant's reply in pieces, computed on the thread that enumerates them. Leaving the loop cancels it.
        /// One that fills the context throws after its last piece.
        /// </summary>
        public IEnumerable<string> Chat(
            IReadOnlyList<Message> messages,
            TurnOptions? options = null,
            CancellationToken cancellationToken = default) =>
            Stream(memory => Turns.Prompt(memory, messages, options), options, cancellationToken);

        /// <summary>The same as <see cref="Chat"/>, computed on the thread pool.</summary>
        public IAsyncEnumerable<string> ChatAsync(
            IReadOnlyList<Message> messages,
            TurnOptions? options = null,
            CancellationToken cancellationToken = default) =>
            OnThreadPool(token => Chat(messages, options, token), cancellationToken);

        /// <summary>The same as <see cref="Chat"/>, for the continuation of a plain text.</summary>
        public IEnumerable<string> Generate(
            string text, TurnOptions? options = null, CancellationToken cancellationToken = default) =>
            Stream(memory => Turns.Prompt(memory, text, options), options, cancellationToken);

        /// <summary>The same as <see cref="Generate"/>, computed on the thread pool.</summary>
        public IAsyncEnumerable<string> GenerateAsync(
            string text, TurnOptions? options = null, CancellationToken cancellationToken = default) =>
            OnThreadPool(token => Generate(text, options, token), cancellationToken);

        /// <summary>For a frame loop: asks for a reply, which <see cref="LanguageModel.Step"/> then advances.</summary>
        public void Begin(IReadOnlyList<Message> messages, TurnOptions? options = null) =>
            BeginTurn(memory => Turns.Prompt(memory, messages, options), options);

        /// <summary>The same for the continuation of a plain text.</summary>
        public void Begin(string text, TurnOptions? options = null) =>
            BeginTurn(memory => Turns.Prompt(memory, text, options), options);

        /// <summary>What the finished steps have added to the reply. Its only garbage is the new text.</summary>
        public unsafe ReplyPiece Poll()
        {
            lock (model.Gate)
            {
                using InlayHandle.Lease chat = model.Chat.Use();
                lm_reply reply;
                Calls.Check(Native.lm_chat_poll(chat.Value, number, &reply, (nuint)sizeof(lm_reply)));
                return new ReplyPiece(reply);
            }
        }

        /// <summary>Ends the reply, if there is one that goes on. The work done so far stays of use.</summary>
        public void Cancel()
        {
            lock (model.Gate)
            {
                using InlayHandle.Lease chat = model.Chat.Use();
                Calls.Check(Native.lm_chat_cancel(chat.Value, number));
            }
        }

        /// <summary>The work done on a conversation whose reply has ended. Its messages are yours to save.</summary>
        public unsafe byte[] SaveState()
        {
            lock (model.Gate)
            {
                using InlayHandle.Lease chat = model.Chat.Use();
                IntPtr stream = model.Place.Stream;
                var saved = new byte[Calls.Check(Native.lm_chat_save(chat.Value, number, IntPtr.Zero, 0, stream))];
                fixed (byte* start = saved)
                {
                    Calls.Check(Native.lm_chat_save(chat.Value, number, (IntPtr)start, (nuint)saved.Length, stream));
                }
                return saved;
            }
        }

        /// <summary>Gives it saved work to reuse. What is damaged or of other weights changes nothing.</summary>
        public unsafe void LoadState(ReadOnlySpan<byte> saved)
        {
            lock (model.Gate)
            {
                using InlayHandle.Lease chat = model.Chat.Use();
                fixed (byte* start = &saved.First())
                {
                    IntPtr stream = model.Place.Stream;
                    Calls.Check(Native.lm_chat_load(chat.Value, number, (IntPtr)start, (nuint)saved.Length, stream));
                }
                turn++;
            }
        }

        private static async IAsyncEnumerable<string> OnThreadPool(
            Func<CancellationToken, IEnumerable<string>> stream, [EnumeratorCancellation] CancellationToken token)
        {
            using IEnumerator<string> pieces = stream(token).GetEnumerator();
            while (await Task.Run(pieces.MoveNext, token).ConfigureAwait(false))
            {
                yield return pieces.Current;
            }
        }

        private IEnumerable<string> Stream(
            Func<HostMemory, lm_prompt> prompt, TurnOptions? options, CancellationToken token)
        {
            token.ThrowIfCancellationRequested();
            long ownTurn = BeginTurn(prompt, options);
            ReplyPiece piece;
            try
            {
                do
                {
                    token.ThrowIfCancellationRequested();
                    piece = Advance(ownTurn);
                    if (piece.Text.Length > 0)
                    {
                        yield return piece.Text;
                    }
                }
                while (piece.End == ReplyEnd.NotYet);
            }
            finally
            {
                Abandon(ownTurn);
            }
            if (piece.End == ReplyEnd.ContextFull)
            {
                throw new InlayException(
                    InlayStatus.InvalidArgument,
                    $"the context is full: the reply was cut at {model.MaxContext} tokens with the prompt; " +
                    "shorten the prompt, lower MaxNewTokens or raise maxContext");
            }
        }

        private unsafe long BeginTurn(Func<HostMemory, lm_prompt> makePrompt, TurnOptions? options)
        {
            using var memory = new HostMemory();
            lm_prompt prompt = makePrompt(memory);
            lm_turn settings = Turns.Turn(memory, options ?? new TurnOptions());
            lock (model.Gate)
            {
                using InlayHandle.Lease chat = model.Chat.Use();
                Calls.Check(Native.lm_chat_begin(chat.Value, number, &prompt, &settings));
                return ++turn;
            }
        }

        private ReplyPiece Advance(long ownTurn)
        {
            lock (model.Gate)
            {
                using InlayHandle.Lease chat = model.Chat.Use();
                if (turn != ownTurn)
                {
                    throw new InvalidOperationException(
                        "another turn has begun in this conversation; give each reader a conversation of its own");
                }
                Calls.Check(Native.lm_chat_step(chat.Value, model.StreamingBudget, model.Place.Stream));
                model.Place.Wait();
                return Poll();
            }
        }

        private void Abandon(long ownTurn)
        {
            try
            {
                lock (model.Gate)
                {
                    if (turn == ownTurn)
                    {
                        Cancel();
                    }
                }
            }
            catch (ObjectDisposedException)
            {
                // The reply has ended with its model.
            }
        }
    }
}
