using System.Text;
using Inlay.Interop;

namespace Inlay
{
    /// <summary>Why a reply has ended.</summary>
    public enum ReplyEnd
    {
        /// <summary>It goes on.</summary>
        NotYet = Native.LM_END_NOT_YET,
        /// <summary>The model drew one of its end tokens.</summary>
        Token = Native.LM_END_TOKEN,
        /// <summary>The text came to a stop string, which is left out.</summary>
        StopString = Native.LM_END_STOP_STRING,
        /// <summary>It has <see cref="TurnOptions.MaxNewTokens"/> tokens.</summary>
        Limit = Native.LM_END_LIMIT,
        /// <summary>The prompt and the reply fill <see cref="LanguageModel.MaxContext"/>.</summary>
        ContextFull = Native.LM_END_CONTEXT_FULL,
        /// <summary>It was cancelled.</summary>
        Cancelled = Native.LM_END_CANCELLED,
        /// <summary>There is no reply: the conversation has had no turn since it was created or loaded.</summary>
        NoTurn = Native.LM_END_NO_TURN,
    }

    /// <summary>What has come of a reply since the last poll.</summary>
    public readonly struct ReplyPiece
    {
        internal unsafe ReplyPiece(in lm_reply reply)
        {
            Text = reply.piece_bytes == 0 ? "" : Encoding.UTF8.GetString(reply.piece, (int)reply.piece_bytes);
            (End, TokenCount) = ((ReplyEnd)reply.end, (int)reply.token_count);
            (PromptTokens, ReusedTokens) = ((int)reply.prompt_tokens, (int)reply.reused_tokens);
        }

        /// <summary>The new text, in whole characters. It may be empty.</summary>
        public string Text { get; }

        /// <summary>Whether and why the reply has ended.</summary>
        public ReplyEnd End { get; }

        /// <summary>How many tokens the whole reply has so far.</summary>
        public int TokenCount { get; }

        /// <summary>The length of the prompt.</summary>
        public int PromptTokens { get; }

        /// <summary>How much of the prompt did not have to be read again.</summary>
        public int ReusedTokens { get; }
    }
}
