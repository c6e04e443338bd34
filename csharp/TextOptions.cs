namespace Inlay
{
    /// <summary>How texts become tokens. What is left null is as the checkpoint says.</summary>
    public class TextOptions
    {
        /// <summary>Is put before each text, or before the query of a pair.</summary>
        public string? Prompt { get; set; }

        /// <summary>One of the checkpoint's prompts, such as "query" or "document".</summary>
        public string? PromptName { get; set; }

        /// <summary>
        /// Texts are cut to this many tokens, special tokens included. Above the checkpoint's own length, it may be at
        /// most 2,048 on the CPU.
        /// </summary>
        public int? MaxLength { get; set; }
    }

    /// <summary>How texts become vectors. What is left null is as the checkpoint says.</summary>
    public sealed class EmbedOptions : TextOptions
    {
        /// <summary>Whether vectors get unit length.</summary>
        public bool? Normalize { get; set; }

        /// <summary>Keeps only this many values of each vector, for a Matryoshka model.</summary>
        public int? Dimension { get; set; }
    }
}
