using System;
using System.IO;
using System.Threading;
using Inlay;

namespace Host
{
    /// <summary>
    /// The model's files under a path that the disk does not have, as an engine's archive gives them.
    /// </summary>
    internal sealed class Pack
    {
        public const string Root = "res://modèle";
        private int openFiles;

        public int OpenFiles => Volatile.Read(ref openFiles);

        public bool CanSeek { get; set; } = true;

        /// <summary>Gets the name of a file that is being read, and says whether that has any bytes left.</summary>
        public Func<string, bool> OnRead { get; set; } = _ => true;

        public LoadOptions Options() => new() { OpenFile = Open };

        private Entry? Open(string path)
        {
            string onDisk = Program.Model + path[Root.Length..];
            // An absent file throws.
            return Directory.Exists(onDisk) ? null : new Entry(this, path, File.ReadAllBytes(onDisk));
        }

        private sealed class Entry : MemoryStream
        {
            private readonly Pack pack;
            private readonly string path;

            public Entry(Pack pack, string path, byte[] bytes) : base(bytes)
            {
                (this.pack, this.path) = (pack, path);
                Interlocked.Increment(ref pack.openFiles);
            }

            public override bool CanSeek => pack.CanSeek;

            // A stream may give fewer bytes than it is asked for.
            public override int Read(Span<byte> buffer)
            {
                var part = new byte[pack.OnRead(path) ? Math.Min(buffer.Length, 1000) : 0];
                int count = Read(part, 0, part.Length);
                part.AsSpan(0, count).CopyTo(buffer);
                return count;
            }

            protected override void Dispose(bool disposing)
            {
                Interlocked.Decrement(ref pack.openFiles);
                base.Dispose(disposing);
            }
        }
    }
}
