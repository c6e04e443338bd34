namespace Inlay
{
    /// <summary>One message of a conversation. It stays text, whatever control tokens it spells.</summary>
    public readonly struct Message
    {
        /// <summary>A message with any role that the checkpoint's template knows.</summary>
        public Message(string role, string content) => (Role, Content) = (role, content);

        /// <summary>Such as "system", "user", "assistant" or "tool".</summary>
        public string Role { get; }

        /// <summary>What is said.</summary>
        public string Content { get; }

        /// <summary>Instructions, such as a character's persona.</summary>
        public static Message System(string content) => new("system", content);

        /// <summary>What the player says.</summary>
        public static Message User(string content) => new("user", content);

        /// <summary>An earlier reply.</summary>
        public static Message Assistant(string content) => new("assistant", content);
    }
}
