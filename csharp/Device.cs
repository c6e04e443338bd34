using System;
using System.Runtime.InteropServices;
using Inlay.Interop;

namespace Inlay
{
    /// <summary>Where a model's memory lives and its work runs. There is no fallback from one to another.</summary>
    public readonly struct Device
    {
        private Device(int kind, int index, IntPtr context) => (Kind, Index, Context) = (kind, index, context);

        /// <summary>The CPU, which needs nothing but the library.</summary>
        public static Device Cpu => new(Native.INLAY_DEVICE_CPU, 0, IntPtr.Zero);

        /// <summary>The number of NVIDIA GPUs, which is 0 without a usable driver.</summary>
        public static int GpuCount => Math.Max(Native.inlay_gpu_count(), 0);

        internal int Kind { get; }

        internal int Index { get; }

        internal IntPtr Context { get; }

        internal bool IsCuda => Kind == Native.INLAY_DEVICE_CUDA;

        /// <summary>The primary context of an NVIDIA GPU.</summary>
        public static Device Cuda(int index = 0) => new(Native.INLAY_DEVICE_CUDA, index, IntPtr.Zero);

        /// <summary>A <c>CUcontext</c> of yours, which must outlive what is loaded into it.</summary>
        public static Device CudaContext(IntPtr context) =>
            context == IntPtr.Zero
                ? throw new ArgumentNullException(nameof(context), "context is null; for a GPU's own, use Device.Cuda")
                : new(Native.INLAY_DEVICE_CUDA, 0, context);

        /// <summary>
        /// A line each on the driver, GPUs, NVRTC and kernel cache, with remedies for what is missing.
        /// </summary>
        public static unsafe string Diagnose(LoadOptions? options = null)
        {
            const int ReportBytes = 16384;
            using InlayHandle runtime = Runtime.Create(options ?? new LoadOptions());
            byte* report = stackalloc byte[ReportBytes];
            Calls.Check(Native.inlay_diagnose(runtime.DangerousGetHandle(), report, ReportBytes));
            return Marshal.PtrToStringUTF8((IntPtr)report);
        }
    }
}
