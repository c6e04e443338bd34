using System.Collections.Generic;

namespace Inlay
{
    /// <summary>
    /// How a reply is drawn, and where it ends. Sampling that is left null is as the checkpoint says.
    /// </summary>
    public sealed class TurnOptions
    {
        /// <summary>
        /// By default as many as the context holds. 0 only reads the prompt, for later turns to reuse.
        /// </summary>
        public int? MaxNewTokens { get; set; }

        /// <summary>
        /// With the same seed, the same prompt gets the same reply. By default another for each turn.
        /// </summary>
        public ulong? Seed { get; set; }

        /// <summary>Divides the logits. 0 takes the likeliest token.</summary>
        public float? Temperature { get; set; }

        /// <summary>Keeps so many of the likeliest tokens. 0 keeps all.</summary>
        public int? TopK { get; set; }

        /// <summary>Keeps the fewest tokens that hold this share of the probability.</summary>
        public float? TopP { get; set; }

        /// <summary>Keeps the tokens whose probability is at least this share of the likeliest one's.</summary>
        public float? MinP { get; set; }

        /// <summary>Divides the logit of each token so far, or multiplies it if it is negative.</summary>
        public float? RepetitionPenalty { get; set; }

        /// <summary>Is subtracted once from the logit of each token of the reply so far.</summary>
        public float PresencePenalty { get; set; }

        /// <summary>The reply ends before the first of these that it completes.</summary>
        public IReadOnlyList<string>? Stop { get; set; }

        /// <summary>Goes on past the model's end tokens.</summary>
        public bool IgnoreEndTokens { get; set; }

        /// <summary>A JSON object of further variables for the template, such as {"enable_thinking": false}.</summary>
        public string? Variables { get; set; }
    }
}
