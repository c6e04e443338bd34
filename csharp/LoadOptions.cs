using System;
using System.IO;
using Inlay.Interop;

namespace Inlay
{
    /// <summary>
    /// The type of the weights and of the inputs of matrix products. Each model's page says which it has.
    /// </summary>
    public enum Precision
    {
        /// <summary>The model's choice for the device.</summary>
        Default = Native.INLAY_PRECISION_DEFAULT,
        /// <summary>Single precision.</summary>
        F32 = Native.INLAY_PRECISION_F32,
        /// <summary>Half precision.</summary>
        F16 = Native.INLAY_PRECISION_F16,
        /// <summary>bfloat16.</summary>
        BF16 = Native.INLAY_PRECISION_BF16,
        /// <summary>Single precision, with the inputs of products rounded to 10 bits. Only on CUDA.</summary>
        TF32 = Native.INLAY_PRECISION_TF32,
        /// <summary>Signed bytes with scales.</summary>
        I8 = Native.INLAY_PRECISION_INT8,
        /// <summary>e4m3 with scales. Needs compute capability 8.9.</summary>
        FP8 = Native.INLAY_PRECISION_FP8,
    }

    /// <summary>How much a log message matters.</summary>
    public enum InlayLogLevel
    {
        /// <summary>The call went on, but slower or with less than was asked.</summary>
        Warning = Native.INLAY_LOG_LEVEL_WARNING,
        /// <summary>What was found, compiled or loaded.</summary>
        Info = Native.INLAY_LOG_LEVEL_INFO,
    }

    /// <summary>How any model is loaded and run. It is read during the load, and may be used for others.</summary>
    public sealed class LoadOptions
    {
        /// <summary>By default the model's choice for the device.</summary>
        public Precision Precision { get; set; }

        /// <summary>
        /// The most threads for loading and CPU work: 16 by default, and never more than there are cores.
        /// </summary>
        public int? MaxThreads { get; set; }

        /// <summary>Uses only the kernels that run on every supported GPU, and beside a graphics API.</summary>
        public bool Portable { get; set; }

        /// <summary>The folder for compiled kernels, or "" for none. By default one in the user's cache.</summary>
        public string? CacheFolder { get; set; }

        /// <summary>Folders in which to look for NVRTC first, separated as in PATH.</summary>
        public string? LibraryPath { get; set; }

        /// <summary>Receives messages, on the thread that is inside a call.</summary>
        public Action<InlayLogLevel, string>? Log { get; set; }

        /// <summary>
        /// Takes the place of the disk. It gets the model's path, or that with "/" and a name, and returns a new stream
        /// each time, or null for a folder or an absent file. Inlay disposes the streams, those of weights when the
        /// model ends. One that cannot seek is copied into memory, which holds up to 2 GB.
        /// </summary>
        public Func<string, Stream?>? OpenFile { get; set; }

        /// <summary>
        /// Takes the place of Inlay's threads. It gets a count and a body, calls the body with each index below the
        /// count, on any threads, and returns when all those calls have.
        /// </summary>
        public Action<int, Action<int>>? ParallelFor { get; set; }
    }
}
